/* Arithmetic on the widest vectors that the build targets: AVX-512 or AVX2. */
#pragma once
#include <immintrin.h>
#include <stdint.h>

#ifdef __AVX512F__
#define LANES 16
#define WIDE(name) _mm512_##name##_ps
#else
#define LANES 8
#define WIDE(name) _mm256_##name##_ps
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#define AT(address) (*(vec *)(address))

static inline vec splat(float x) { return WIDE(set1)(x); }

/* x86's minimum and maximum pass on a NaN in their second operand. */
static inline vec at_least(vec floor, vec x) { return WIDE(max)(floor, x); }
static inline vec at_most(vec ceiling, vec x) { return WIDE(min)(ceiling, x); }

#ifdef __AVX512F__
static inline float total(vec x) { return _mm512_reduce_add_ps(x); }
static inline vec gather(const float *table, ivec at) { return _mm512_i32gather_ps((__m512i)at, table, 4); }
#else
static inline float total(vec x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}
static inline vec gather(const float *table, ivec at) { return _mm256_i32gather_ps(table, (__m256i)at, 4); }
#endif

/* 2^x for x <= 0. It stops at 2^-64, so that no later product is denormal, which would be slow. */
static inline vec power_of_two(vec x) {
    x = at_least(splat(-64), x);
    vec rounded = x + 0x1.8p23f; /* its low bits are the nearest integer */
    vec f = x - (rounded - 0x1.8p23f);
    /* A minimax fit of 2^f on [-0.5, 0.5], good to 2e-9. */
    vec p = 0.00133999379f + f * 0.000153458288f;
    p = 1 + f * (0.693147206f + f * (0.240226469f + f * (0.0555032876f + f * (0.00961848896f + f * p))));
    return p * (vec)(((uvec)rounded + 127) << 23);
}

/* The exact GELU, not the tanh form: max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. */
static inline vec gelu(vec x) {
    vec a = at_most(splat(6), (vec)((ivec)x & INT32_MAX));
    /* A minimax fit of log2 Q on [0, 6], which leaves an error of 1e-8 in the result. */
    vec p = -0.000253412960f + a * (-0.000138096380f + a * (2.92734676e-5f + a * -1.99200554e-6f));
    p = -0.459172249f + a * (-0.0526030138f + a * (0.00721635157f + a * p));
    return at_least(splat(0), x) - a * power_of_two(-0.999999881f + a * (-1.15110970f + a * p));
}
