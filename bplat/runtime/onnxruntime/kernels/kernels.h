/* The parts of a transformer block that lie between its matrix products, and those products in int8.
 * Tokens are rows of floats, or of bytes: what ONNX's QuantizeLinear makes, with 128 as zero. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define STEP 16 /* every width is a multiple of this, and so of both vector sizes */
#define TAPS 10 /* rows of a depthwise convolution's weights: nine places and the bias */
#define COLUMNS 64 /* outputs in one task of an int8 product */
#define AVX2_ROWS 64 /* the most rows in such a task, for each product */
#define VNNI_ROWS 264

/* Where a kernel's results go, and what is done to them on the way, in this order, to save a pass over each. */
typedef struct {
    bool gelu;                 /* only after a product, which applies it before `store` */
    const float *residual;     /* NULL, or [rows, width] to add */
    const float *gain, *shift; /* both NULL, or [width]; only for bytes */
    bool as_bytes;
    float scale; /* for bytes: one over their step */
    void *data;  /* [rows, width] */
    int64_t width;
} Output;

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

/* Outputs first to last - 1 of an int8 product. */
typedef struct {
    const uint8_t *bytes; /* [rows, inputs] */
    int64_t rows, inputs, first, last;
    const float *scales, *bias; /* [outputs] */
} Product;

/* `places` says which STEP inputs each piece reads. `bounds` has the first piece of each STEP outputs, and then the
 * number of pieces. */
void multiply_avx2(Product p, const Piece *pieces, const int32_t *places, const int32_t *bounds, Output out);
/* `panels` is [outputs / COLUMNS, 1 + inputs / 4, COLUMNS]: the sums' starting values, then four weights a word. */
void multiply_vnni(Product p, const int32_t *panels, Output out);
void layer_norm(Norm norm, const float *x, int64_t rows, Output out);
void activate(const float *x, int64_t rows, Output out);
/* Channels first to last - 1 of the whole image, to [N, last - first]. */
void convolve(const Depthwise *layer, int64_t first, int64_t last, float *out);
/* u + GELU(convolution of u), for one row of the grid. From here on, `out` is the whole image's. */
void mix(const Depthwise *u, int64_t row, Output out);
/* One head's channels: its attention plus the position encoding. False if memory ran out. */
bool attend(const Attention *attention, int64_t head, Output out);
/* One head of a plain ViT, in which all the tokens attend to each other. q, k and v are [tokens, width]. */
bool attend_all(const float *q, const float *k, const float *v, int64_t tokens, int64_t d, int64_t head, Output out);
