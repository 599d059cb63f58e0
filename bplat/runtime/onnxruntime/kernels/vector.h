/* Arithmetic on the widest vectors that the build targets: AVX-512 or AVX2. */
#pragma once
#include <immintrin.h>
#include <stdint.h>

#include "kernels.h"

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
static inline uint32_t lanes_above(ivec x, int32_t bound) {
    return _mm512_cmpgt_epi32_mask((__m512i)x, _mm512_set1_epi32(bound));
}
static inline void interleave(vec a, vec b, vec *out) {
    ivec order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    out[0] = _mm512_permutex2var_ps(a, (__m512i)order, b);
    out[1] = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
}
static inline void store_bytes(void *address, vec x) {
    _mm_storeu_si128(address, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)) ^ _mm_set1_epi8(-128));
}
#else
static inline float total(vec x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}
static inline vec gather(const float *table, ivec at) { return _mm256_i32gather_ps(table, (__m256i)at, 4); }
static inline uint32_t lanes_above(ivec x, int32_t bound) { return _mm256_movemask_ps((__m256)(x > bound)); }
static inline void interleave(vec a, vec b, vec *out) {
    vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, 0x20);
    out[1] = _mm256_permute2f128_ps(low, high, 0x31);
}
static inline void store_bytes(void *address, vec x) {
    __m256i whole = _mm256_cvtps_epi32(x);
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64(address, _mm_packs_epi16(halves, halves) ^ _mm_set1_epi8(-128));
}
#endif

/* A step of a polynomial must wait for the one before it, so several vectors take each step side by side. */
#define TOGETHER 4
#define EACH(i) _Pragma("GCC unroll 4") for (int i = 0; i < TOGETHER; i++)

/* The coefficients go from the highest power down. */
static inline void polynomial(const float *coefficients, int degree, const vec *x, vec *out) {
    EACH(i) out[i] = splat(coefficients[0]);
#pragma GCC unroll 8
    for (int step = 1; step <= degree; step++) EACH(i) out[i] = out[i] * x[i] + coefficients[step];
}

/* 2^x for x from -64 to 0, in place, on TOGETHER vectors. */
static inline void power_of_two(vec *x) {
    /* A minimax fit of 2^f on [-0.5, 0.5], good to 2e-9. */
    const float fit[] = {0.000153458288f, 0.00133999379f, 0.00961848896f, 0.0555032876f, 0.240226469f, 0.693147206f, 1};
    const float magic = 0x1.8p23f + 127; /* a sum with it has the nearest integer, as an exponent, in its low bits */
    vec rounded[TOGETHER], f[TOGETHER];
    EACH(i) rounded[i] = x[i] + magic, f[i] = x[i] - (rounded[i] - magic);
    polynomial(fit, 6, f, x);
    EACH(i) x[i] *= (vec)((uvec)rounded[i] << 23);
}

/* In place, on TOGETHER vectors. It is the exact GELU, not the tanh form: max(x, 0) - |x| Q(|x|), where Q is the
 * normal distribution's tail. */
static inline __attribute__((always_inline)) void gelu(vec *x) {
    /* A minimax fit of log2 Q on [0, 6], which leaves an error of 1e-8 in the result. */
    const float fit[] = {-1.99200554e-6f, 2.92734676e-5f, -0.000138096380f, -0.000253412960f, 0.00721635157f,
                         -0.0526030138f,  -0.459172249f,  -1.15110970f,     -0.999999881f};
    vec a[TOGETHER], tail[TOGETHER];
    EACH(i) a[i] = at_most(splat(6), (vec)((ivec)x[i] & INT32_MAX));
    polynomial(fit, 8, a, tail);
    power_of_two(tail);
    EACH(i) x[i] = at_least(splat(0), x[i]) - a[i] * tail[i];
}

/* Channels c to c + LANES - 1 of a row. */
static inline void store(Output out, int64_t row, int64_t c, vec x) {
    int64_t at = row * out.width + c;
    if (out.residual) x += AT(out.residual + at);
    if (out.as_bytes) {
        if (out.gain) x = x * AT(out.gain + c) + AT(out.shift + c);
        /* Too large a float would convert to the lowest integer. */
        store_bytes((uint8_t *)out.data + at, at_most(splat(127), x * out.scale));
    } else {
        AT((float *)out.data + at) = x;
    }
}
