/* LayerNorm, GELU and the depthwise convolutions, on channels-last tokens. */
#include <math.h>

#include "kernels.h"
#include "vector.h"

void layer_norm(Norm norm, const float *x, int64_t rows, Output out) {
    int64_t width = out.width;
    for (int64_t first = 0; first < rows; first += TOGETHER) {
        const float *row[TOGETHER];
        vec sums[TOGETHER] = {0}, squares[TOGETHER] = {0};
        float mean[TOGETHER], scale[TOGETHER];
        EACH(i) row[i] = x + (first + i < rows ? first + i : first) * width;
        for (int64_t c = 0; c < width; c += LANES)
            EACH(i) sums[i] += AT(row[i] + c);
        EACH(i) mean[i] = total(sums[i]) / width;
        for (int64_t c = 0; c < width; c += LANES)
            EACH(i) squares[i] += (AT(row[i] + c) - mean[i]) * (AT(row[i] + c) - mean[i]);
        EACH(i) scale[i] = 1 / sqrtf(total(squares[i]) / width + norm.epsilon);
        for (int i = 0; i < TOGETHER && first + i < rows; i++)
            for (int64_t c = 0; c < width; c += LANES) {
                vec standard = (AT(row[i] + c) - mean[i]) * scale[i];
                store(out, first + i, c, standard * AT(norm.gain + c) + AT(norm.shift + c));
            }
    }
}

void activate(const float *x, int64_t rows, Output out) {
    for (int64_t row = 0; row < rows; row++, x += out.width)
        for (int64_t c = 0; c < out.width; c += TOGETHER * LANES) {
            vec values[TOGETHER];
            EACH(i) values[i] = AT(x + (c + i * LANES < out.width ? c + i * LANES : c));
            gelu(values);
            EACH(i) if (c + i * LANES < out.width) store(out, row, c + i * LANES, values[i]);
        }
}

/* It slides along the row with the weights in registers, so each output costs three loads. They go `stride` apart. */
static inline void slide(const Depthwise *layer, int64_t row, int64_t c, float *out, int64_t stride) {
    int64_t grid = layer->grid, width = layer->width;
    const float *here = layer->tokens + row * grid * width + c;
    const float *above = row ? here - grid * width : here, *below = row + 1 < grid ? here + grid * width : here;
    vec w[TAPS];
    for (int tap = 0; tap < TAPS; tap++) w[tap] = AT(layer->taps + tap * width + c);
    if (above == here) w[0] = w[1] = w[2] = splat(0);
    if (below == here) w[6] = w[7] = w[8] = splat(0);

    vec sum = w[9] + w[1] * AT(above) + w[4] * AT(here) + w[7] * AT(below);
    vec next = w[9] + w[0] * AT(above) + w[3] * AT(here) + w[6] * AT(below);
    for (int64_t right = width; right < grid * width; right += width, out += stride) {
        vec a = AT(above + right), h = AT(here + right), b = AT(below + right);
        AT(out) = sum + w[2] * a + w[5] * h + w[8] * b;
        sum = next + w[1] * a + w[4] * h + w[7] * b;
        next = w[9] + w[0] * a + w[3] * h + w[6] * b;
    }
    AT(out) = sum;
}

void convolve(const Depthwise *layer, int64_t first, int64_t last, float *out) {
    int64_t grid = layer->grid, stride = last - first;
    for (int64_t row = 0; row < grid; row++)
        for (int64_t c = 0; c < stride; c += LANES) slide(layer, row, first + c, out + row * grid * stride + c, stride);
}

void mix(const Depthwise *u, int64_t row, Output out) {
    int64_t grid = u->grid, width = u->width;
    const float *tokens = u->tokens + row * grid * width;
    vec sums[grid + TOGETHER];
    EACH(i) sums[grid + i] = splat(0);
    for (int64_t c = 0; c < width; c += LANES) {
        slide(u, row, c, (float *)sums, LANES);
        for (int64_t x = 0; x < grid; x += TOGETHER) gelu(sums + x);
        for (int64_t x = 0; x < grid; x++) store(out, row * grid + x, c, AT(tokens + x * width + c) + sums[x]);
    }
}
