/* LayerNorm, GELU and the depthwise convolutions, on channels-last tokens. */
#include <math.h>

#include "kernels.h"
#include "vector.h"

void layer_norm(const Norm *norm, const float *x, int64_t width, float *out) {
    vec sums = {0}, squares = {0};
    for (int64_t c = 0; c < width; c += LANES) sums += AT(x + c);
    float mean = total(sums) / width;
    for (int64_t c = 0; c < width; c += LANES) squares += (AT(x + c) - mean) * (AT(x + c) - mean);
    float scale = 1 / sqrtf(total(squares) / width + norm->epsilon);
    const float *gain = norm->gain, *shift = norm->shift;
    for (int64_t c = 0; c < width; c += LANES) AT(out + c) = (AT(x + c) - mean) * scale * AT(gain + c) + AT(shift + c);
}

void activate(const float *x, int64_t count, float *out) {
    for (int64_t c = 0; c < count; c += LANES) AT(out + c) = gelu(AT(x + c));
}

/* It slides along the row with the weights in registers, so each output costs three loads. */
static inline void slide(const Depthwise *layer, int64_t row, int64_t c, bool mixing, float *out) {
    int64_t grid = layer->grid, width = layer->width;
    const float *here = layer->tokens + row * grid * width + c;
    const float *above = row ? here - grid * width : here, *below = row + 1 < grid ? here + grid * width : here;
    vec w[TAPS];
    for (int tap = 0; tap < TAPS; tap++) w[tap] = AT(layer->taps + tap * width + c);
    if (above == here) w[0] = w[1] = w[2] = splat(0);
    if (below == here) w[6] = w[7] = w[8] = splat(0);

    out += row * grid * width + c;
    vec sum = w[9] + w[1] * AT(above) + w[4] * AT(here) + w[7] * AT(below);
    vec next = w[9] + w[0] * AT(above) + w[3] * AT(here) + w[6] * AT(below);
    for (int64_t x = 0; x < grid * width; x += width) {
        vec a = {0}, h = {0}, b = {0}; /* the column to the right */
        if (x + width < grid * width) a = AT(above + x + width), h = AT(here + x + width), b = AT(below + x + width);
        sum = sum + w[2] * a + w[5] * h + w[8] * b;
        if (mixing) sum = AT(here + x) + gelu(sum);
        AT(out + x) = sum;
        sum = next + w[1] * a + w[4] * h + w[7] * b;
        next = w[9] + w[0] * a + w[3] * h + w[6] * b;
    }
}

void convolve(const Depthwise *layer, int64_t row, int64_t first, int64_t last, float *out) {
    for (int64_t c = first; c < last; c += LANES) slide(layer, row, c, false, out);
}

void mix(const Depthwise *u, int64_t row, float *out) {
    for (int64_t c = 0; c < u->width; c += LANES) slide(u, row, c, true, out);
}
