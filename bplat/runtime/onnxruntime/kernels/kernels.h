/* The parts of a BPLAT block that lie between its matrix products, and those products in int8.
 * Tokens are rows of floats. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define STEP 16 /* every width is a multiple of this, and so of both vector sizes */
#define TAPS 10 /* rows of a depthwise convolution's weights: nine places and the bias */
#define ROWS 64 /* in one task of a row-wise operator */
#define COLUMNS 64 /* outputs in one task of the int8 product, so that threads can share an image of ROWS tokens */

typedef struct {
    const float *gain, *shift;
    float epsilon;
} Norm;

/* One image's tokens, [grid, grid, width], and the convolution over them. */
typedef struct {
    const float *tokens, *taps;
    int64_t grid, width;
} Depthwise;

/* One image's attention. Its window heads come first. */
typedef struct {
    const float *qk; /* [N, 2 * width] */
    Depthwise v;
    int64_t d; /* a head's width */

    int64_t window_heads, windows, window_size, biased_windows; /* the last is 1 if all windows share their bias */
    const int32_t *members;                                     /* [windows, window_size], the tokens of each */
    const float *window_bias; /* [biased_windows, window_heads, keys, queries rounded up to STEP] */

    int64_t clusters;
    Norm sphere;
    const float *centroids;  /* [cluster heads, clusters, d] */
    const float *tie_break;  /* [N] */
    const float *bias_table; /* [cluster heads, 2 * grid - 1, 2 * grid - 1] */
    int64_t *picks;          /* written: [2 (queries, keys), cluster heads, clusters, N / clusters] */
} Attention;

/* The weights from STEP inputs to STEP outputs: for each vector of eight outputs, four turns of four inputs. */
typedef struct {
    int16_t start[2][16];
    int8_t weights[2][4][32];
} Piece;

typedef struct {
    int64_t inputs, outputs;
    float step;                 /* of the quantised input */
    const float *scales, *bias; /* [outputs] */
    const Piece *pieces;
    const int32_t *places; /* which STEP inputs each piece reads */
    const int32_t *bounds; /* the first piece of each STEP outputs, and then the number of pieces */
} Linear;

/* At most ROWS rows, to `bytes` [inputs / STEP, rows, STEP]. */
void quantise_rows(const Linear *layer, const float *x, int64_t rows, uint8_t *bytes);
/* Outputs first to last - 1 of those rows. `out` is their whole [rows, outputs]. */
void linear(const Linear *layer, const uint8_t *bytes, int64_t rows, int64_t first, int64_t last, float *out);
void layer_norm(const Norm *norm, const float *x, int64_t width, float *out);
void activate(const float *x, int64_t count, float *out);
/* Channels first to last - 1 of one row of the grid. From here on, `out` is the whole image's [N, width]. */
void convolve(const Depthwise *layer, int64_t row, int64_t first, int64_t last, float *out);
/* u + GELU(convolution of u), for one row of the grid. */
void mix(const Depthwise *u, int64_t row, float *out);
/* One head's channels: its attention plus the position encoding. False if memory ran out. */
bool attend(const Attention *attention, int64_t head, float *out);
