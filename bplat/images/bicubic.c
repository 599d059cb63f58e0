/* Bicubic resizing for AVX2, with exactly Pillow's pixels: the same weights, fixed point, and rounding after each pass.
 *
 * It must be compiled without fused multiply-adds, which would round the weights differently. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define AVX2 __attribute__((target("avx2")))
#define FRACTION_BITS 22 /* of a weight; a pixel takes 8 more, and overshoot the last 2 */
#define HALF (1 << (FRACTION_BITS - 1))
#define ROWS 4 /* that are narrowed at once, and share the loading of the weights */

/* How Pillow lends an image: the first fields of Arrow's C data interface. The one child's second buffer is RGBX. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

/* One output position is the weighted sum of `count` input positions, from `first` on. */
typedef struct {
    int first, count;
    int32_t *weights;
} Window;

static double cubic(double distance) {
    double x = fabs(distance);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* The windows that take `start` to `end`, of `inputs` positions, to `outputs` positions. One block, to be freed. */
static AVX2 Window *windows(int inputs, float start, float end, int outputs) {
    double step = (double)(end - start) / outputs, stretch = step < 1 ? 1 : step;
    size_t longest = 4 * stretch + 3;
    Window *all = malloc(outputs * (sizeof(Window) + longest * sizeof(int32_t)) + longest * sizeof(double));
    if (!all) return NULL;
    double *exact = (double *)(all + outputs), squeeze = 1 / stretch;
    for (int i = 0; i < outputs; i++) {
        double centre = start + (i + 0.5) * step, total = 0;
        int first = centre - 2 * stretch + 0.5, last = centre + 2 * stretch + 0.5;
        first = first < 0 ? 0 : first;
        int count = (last > inputs ? inputs : last) - first;
        int32_t *weights = (int32_t *)(exact + longest) + i * longest;
        for (int k = 0; k < count; k++) total += exact[k] = cubic((first + k - centre + 0.5) * squeeze);
        for (int k = 0; k < count; k++) {
            double share = exact[k] / total;
            weights[k] = share * (1 << FRACTION_BITS) + copysign(0.5, share);
        }
        all[i] = (Window){first, count, weights};
    }
    return all;
}

/* Adds two RGBX pixels times their weights: the first to the low half of `sums`, and the second to the high. */
static inline AVX2 __m256i add_two(__m256i sums, __m128i pixels, __m256i weights) {
    return _mm256_add_epi32(sums, _mm256_mullo_epi32(_mm256_cvtepu8_epi32(pixels), weights));
}

/* ROWS RGBX rows to RGB rows of `width` pixels. It writes one byte past the end of each. */
static AVX2 void narrow_rows(const uint32_t *rows[ROWS], const Window *columns, int width, uint8_t *narrowed[ROWS]) {
    for (size_t x = 0; x < (size_t)width; x++) {
        size_t at = columns[x].first, end = at + columns[x].count;
        const int32_t *weights = columns[x].weights;
        __m256i sums[ROWS];
        for (int r = 0; r < ROWS; r++) sums[r] = _mm256_set1_epi32(HALF / 2);
        for (; at + 1 < end; at += 2, weights += 2) {
            __m256i both = _mm256_setr_m128i(_mm_set1_epi32(weights[0]), _mm_set1_epi32(weights[1]));
            for (int r = 0; r < ROWS; r++) sums[r] = add_two(sums[r], _mm_loadu_si64(rows[r] + at), both);
        }
        if (at < end)
            for (int r = 0; r < ROWS; r++)
                sums[r] = add_two(sums[r], _mm_loadu_si32(rows[r] + at), _mm256_set1_epi32(*weights));
        for (int r = 0; r < ROWS; r++) {
            __m128i pixel = _mm_add_epi32(_mm256_castsi256_si128(sums[r]), _mm256_extracti128_si256(sums[r], 1));
            pixel = _mm_srai_epi32(pixel, FRACTION_BITS);
            pixel = _mm_packs_epi32(pixel, pixel);
            _mm_storeu_si32(narrowed[r] + 3 * x, _mm_packus_epi16(pixel, pixel));
        }
    }
}

/* The weighted sum of a window's rows, each of `length` bytes and a spare one. The compiler vectorises these loops. */
static AVX2 void mix_rows(const uint8_t *rows, size_t length, Window window, int32_t *restrict sums, uint8_t *mixed) {
    for (size_t i = 0; i < length; i++) sums[i] = HALF;
    for (int k = 0; k < window.count; k++) {
        const uint8_t *row = rows + (window.first + k) * (length + 1);
        for (size_t i = 0; i < length; i++) sums[i] += row[i] * window.weights[k];
    }
    for (size_t i = 0; i < length; i++) {
        int32_t value = sums[i] >> FRACTION_BITS;
        mixed[i] = value < 0 ? 0 : value > 255 ? 255 : value;
    }
}

int runs_here(void) { return __builtin_cpu_supports("avx2"); }

/* A box of an image, to RGB. Returns 0 if memory ran out. */
int resize(const ArrowArray *lent, int width, int height, float left, float top, float right, float bottom,
           uint8_t *resized, int new_width, int new_height) {
    const uint32_t *image = lent->children[0]->buffers[1];
    size_t length = 3 * (size_t)new_width;
    Window *columns = windows(width, left, right, new_width), *rows = windows(height, top, bottom, new_height);
    uint8_t *narrowed = malloc((length + 1) * height);
    int32_t *sums = malloc(length * sizeof(int32_t));
    int allocated = columns && rows && narrowed && sums;
    if (allocated) {
        size_t end = rows[new_height - 1].first + rows[new_height - 1].count;
        for (size_t y = rows[0].first; y < end; y += ROWS) {
            const uint32_t *from[ROWS];
            uint8_t *to[ROWS];
            for (size_t r = 0; r < ROWS; r++) {
                size_t row = y + r < end ? y + r : y; /* a short last group repeats a row */
                from[r] = image + row * width, to[r] = narrowed + row * (length + 1);
            }
            narrow_rows(from, columns, new_width, to);
        }
        for (size_t y = 0; y < (size_t)new_height; y++) mix_rows(narrowed, length, rows[y], sums, resized + y * length);
    }
    free(columns), free(rows), free(narrowed), free(sums);
    return allocated;
}
