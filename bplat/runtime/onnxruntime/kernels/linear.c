/* The int8 matrix products. */
#include "kernels.h"
#include "vector.h"

/* `sums` is [rows, vectors], for the outputs from `c` on, and has room for a multiple of TOGETHER. */
static inline void store_sums(Product p, ivec *sums, int64_t row, int64_t rows, int64_t c, int vectors, Output out) {
    vec *x = (vec *)sums;
    for (int v = 0; v < vectors; v++) {
        vec scales = AT(p.scales + c + v * LANES), bias = AT(p.bias + c + v * LANES);
        for (int64_t i = v; i < rows * vectors; i += vectors)
            x[i] = __builtin_convertvector(sums[i], vec) * scales + bias;
    }
    for (int64_t i = 0; out.gelu && i < rows * vectors; i += TOGETHER) gelu(x + i);
    for (int64_t i = 0; i < rows; i++)
        for (int v = 0; v < vectors; v++) store(out, row + i, c + v * LANES, x[i * vectors + v]);
}

/* For AVX2 without VNNI.
 *
 * There the usual way takes two multiplications for 32 products: one makes pairs in 16 bits, and the other widens
 * them. Here four are added in 16 bits before one widening. The sums wrap on the way, and still end exact, because
 * fused.py bounds the weights that meet in a lane. */

static __m256i load(const void *address) { return _mm256_loadu_si256(address); }

/* The piece stays in registers while the rows pass. */
static inline void add_piece(const Piece *piece, const uint8_t *bytes, int64_t rows, int64_t stride,
                             __m256i (*sums)[2]) {
    __m256i start[2], weights[2][4], ones = _mm256_set1_epi16(1);
    for (int v = 0; v < 2; v++) {
        start[v] = load(piece->start[v]);
        for (int turn = 0; turn < 4; turn++) weights[v][turn] = load(piece->weights[v][turn]);
    }
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row++) {
        __m256i narrow[2] = {start[0], start[1]};
        for (int turn = 0; turn < 4; turn++) {
            __m256i four = (__m256i)_mm256_broadcast_ss((const float *)(bytes + row * stride) + turn);
            for (int v = 0; v < 2; v++) {
                narrow[v] = _mm256_add_epi16(narrow[v], _mm256_maddubs_epi16(four, weights[v][turn]));
                __asm__("" : "+x"(narrow[v])); /* keeps this order of additions, which needs the fewest registers */
            }
        }
        for (int v = 0; v < 2; v++) sums[row][v] = _mm256_add_epi32(sums[row][v], _mm256_madd_epi16(narrow[v], ones));
    }
}

void multiply_avx2(Product p, const Piece *pieces, const int32_t *places, const int32_t *bounds, Output out) {
    for (int64_t c = p.first; c < p.last; c += STEP) {
        __m256i sums[AVX2_ROWS][2] = {0};
        for (int64_t at = bounds[c / STEP]; at < bounds[c / STEP + 1]; at++) {
            for (size_t line = 0; line < sizeof(Piece); line += 64)
                __builtin_prefetch((const char *)(pieces + at + 2) + line);
            add_piece(pieces + at, p.bytes + places[at] * STEP, p.rows, p.inputs, sums);
        }
        store_sums(p, (ivec *)sums, 0, p.rows, c, STEP / LANES, out);
    }
}

/* For AVX-512 with VNNI. One image's product is too short to hide the wait for its weights, which do not fit the
 * core's cache. So the next panel of them is fetched, at an even pace, while this one is in use. */
#ifdef __AVX512F__

#define TILE 6 /* rows: their 24 sums, four vectors of weights and the inputs fill the registers */
#define VECTORS (COLUMNS / LANES)

static inline __attribute__((always_inline)) void multiply_tile(
    const uint8_t *bytes, int rows, int64_t inputs, const ivec *panel, const char *ahead, int64_t pace, ivec *results) {
    ivec sums[TILE * VECTORS];
#pragma GCC unroll 24
    for (int i = 0; i < rows * VECTORS; i++) sums[i] = panel[i % VECTORS];
    for (const uint8_t *end = bytes + inputs; bytes < end; bytes += 4, ahead += pace) {
        panel += VECTORS;
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 24
        for (int i = 0; i < rows * VECTORS; i++) {
            vec four = _mm512_broadcastss_ps(_mm_load_ss((const float *)(bytes + i / VECTORS * inputs)));
            /* With the intrinsic, gcc copies each sum to another register and back. */
            __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[i]) : "v"(four), "v"(panel[i % VECTORS]));
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * VECTORS; i++) results[i] = sums[i];
}

void multiply_vnni(Product p, const int32_t *panels, Output out) {
    int64_t turns = p.inputs / 4, pace = COLUMNS * 4 / ((p.rows + TILE - 1) / TILE) + 1;
    const int32_t *panel = panels + p.first * (1 + turns);
    const char *ahead = (const char *)(panel + COLUMNS * (1 + turns));
    for (int64_t row = 0, rows; row < p.rows; row += rows, ahead += pace * turns) {
        ivec sums[TILE * VECTORS];
        rows = p.rows - row < TILE ? p.rows - row : TILE;
#pragma GCC unroll 6
        for (int known = 1; known <= TILE; known++) /* a copy for each number of rows, so that its loops unroll */
            if (rows == known)
                multiply_tile(p.bytes + row * p.inputs, known, p.inputs, (ivec *)panel, ahead, pace, sums);
        store_sums(p, sums, row, rows, p.first, VECTORS, out);
    }
}
#endif
