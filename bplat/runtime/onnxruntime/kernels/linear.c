/* The int8 matrix product, for AVX2 without VNNI.
 *
 * There the usual way takes two multiplications for 32 products: one makes pairs in 16 bits, and the other widens
 * them. Here four are added in 16 bits before one widening. The sums wrap on the way, and still end exact, because
 * packed.py bounds the weights that meet in a lane. */
#include <immintrin.h>

#include "kernels.h"

static __m256i load(const void *address) { return _mm256_loadu_si256(address); }

/* STEP inputs, as ONNX's QuantizeLinear makes them, plus 128: x86 multiplies unsigned by signed bytes. */
static __m128i quantise(const float *x, float scale) {
    __m128i halves[2];
    for (int v = 0; v < 2; v++) {
        __m256i whole = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_loadu_ps(x + 8 * v) * scale, _mm256_set1_ps(127)));
        halves[v] = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    }
    return _mm_packs_epi16(halves[0], halves[1]) ^ _mm_set1_epi8(-128);
}

void quantise_rows(const Linear *layer, const float *x, int64_t rows, uint8_t *bytes) {
    int64_t inputs = layer->inputs;
    float scale = 1 / layer->step;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < inputs; c += STEP)
            _mm_storeu_si128((void *)(bytes + c * rows + row * STEP), quantise(x + row * inputs + c, scale));
}

/* The piece stays in registers while the rows pass. */
static inline void multiply(const Piece *piece, const uint8_t *bytes, int64_t rows, __m256i (*sums)[2]) {
    __m256i start[2], weights[2][4], ones = _mm256_set1_epi16(1);
    for (int v = 0; v < 2; v++) {
        start[v] = load(piece->start[v]);
        for (int turn = 0; turn < 4; turn++) weights[v][turn] = load(piece->weights[v][turn]);
    }
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row++) {
        __m256i narrow[2] = {start[0], start[1]};
        for (int turn = 0; turn < 4; turn++) {
            __m256i four = (__m256i)_mm256_broadcast_ss((const float *)(bytes + row * STEP) + turn);
            for (int v = 0; v < 2; v++) {
                narrow[v] = _mm256_add_epi16(narrow[v], _mm256_maddubs_epi16(four, weights[v][turn]));
                __asm__("" : "+x"(narrow[v])); /* keeps this order of additions, which needs the fewest registers */
            }
        }
        for (int v = 0; v < 2; v++) sums[row][v] = _mm256_add_epi32(sums[row][v], _mm256_madd_epi16(narrow[v], ones));
    }
}

void linear(const Linear *layer, const uint8_t *bytes, int64_t rows, int64_t first, int64_t last, float *out) {
    int64_t outputs = layer->outputs;
    for (int64_t c = first; c < last; c += STEP) {
        __m256i sums[ROWS][2] = {0};
        for (int64_t at = layer->bounds[c / STEP]; at < layer->bounds[c / STEP + 1]; at++) {
            for (size_t line = 0; line < sizeof(Piece); line += 64)
                __builtin_prefetch((const char *)(layer->pieces + at + 2) + line);
            multiply(layer->pieces + at, bytes + layer->places[at] * rows * STEP, rows, sums);
        }
        for (int v = 0; v < 2; v++) {
            __m256 scales = _mm256_loadu_ps(layer->scales + c + 8 * v), bias = _mm256_loadu_ps(layer->bias + c + 8 * v);
            for (int64_t row = 0; row < rows; row++)
                _mm256_storeu_ps(out + row * outputs + c + 8 * v, _mm256_cvtepi32_ps(sums[row][v]) * scales + bias);
        }
    }
}
