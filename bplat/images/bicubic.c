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

static inline AVX2 __m256i two_everywhere(const void *pair) { return _mm256_broadcastq_epi64(_mm_loadu_si64(pair)); }

/* `two` holds two RGBX pixels. Their reds, greens and blues, side by side in 32 bits each, times their `weights`. */
static inline AVX2 __m256i weighted(__m256i two, __m256i weights) {
    const int byte = 0x80808000, none = 0x80808080; /* to the shuffle, 0x80 means zero */
    __m256i order = _mm256_setr_epi32(byte + 0, byte + 4, byte + 1, byte + 5, byte + 2, byte + 6, none, none);
    return _mm256_mullo_epi32(_mm256_shuffle_epi8(two, order), weights);
}

/* An RGBX row to an RGB row of `width` pixels. It writes one byte past the end. */
static AVX2 void resize_row(const uint32_t *row, const Window *columns, int width, uint8_t *resized) {
    for (int x = 0; x < width; x++) {
        const uint32_t *pixels = row + columns[x].first;
        const int32_t *weights = columns[x].weights;
        __m256i sums = _mm256_set1_epi64x(HALF);
        int k = columns[x].count % 2;
        if (k) sums = _mm256_add_epi32(sums, weighted(_mm256_set1_epi64x(*pixels), _mm256_set1_epi32(*weights)));
        for (; k < columns[x].count; k += 2)
            sums = _mm256_add_epi32(sums, weighted(two_everywhere(pixels + k), two_everywhere(weights + k)));
        __m128i pixel = _mm_hadd_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
        pixel = _mm_srai_epi32(pixel, FRACTION_BITS);
        pixel = _mm_packs_epi32(pixel, pixel);
        _mm_storeu_si32(resized + 3 * x, _mm_packus_epi16(pixel, pixel));
    }
}

/* The weighted sum of a window's rows, each of `length` bytes. The compiler vectorises these loops. */
static AVX2 void mix_rows(const uint8_t *rows, size_t length, Window window, int32_t *restrict sums, uint8_t *mixed) {
    for (size_t i = 0; i < length; i++) sums[i] = HALF;
    for (int k = 0; k < window.count; k++)
        for (size_t i = 0; i < length; i++) sums[i] += rows[(window.first + k) * length + i] * window.weights[k];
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
    uint8_t *narrowed = malloc(length * height + 1);
    int32_t *sums = malloc(length * sizeof(int32_t));
    int allocated = columns && rows && narrowed && sums;
    if (allocated) {
        Window last = rows[new_height - 1];
        for (size_t y = rows[0].first; y < (size_t)(last.first + last.count); y++)
            resize_row(image + y * width, columns, new_width, narrowed + y * length);
        for (size_t y = 0; y < (size_t)new_height; y++) mix_rows(narrowed, length, rows[y], sums, resized + y * length);
    }
    free(columns), free(rows), free(narrowed), free(sums);
    return allocated;
}
