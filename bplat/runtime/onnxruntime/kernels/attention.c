/* Attention inside windows and clusters. Rows are read and added where they lie, so nothing is gathered back. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "vector.h"

#define TILE 8 /* sums kept in registers at once */
#define LOG2_E 1.44269504f

/* One head's rows, and room to work in. */
typedef struct {
    const float *q, *k, *v;
    int64_t qk_stride, v_stride, d, tokens;
    int64_t size, padded;  /* the tokens in a group, and that number rounded up to TILE */
    vec *keys, *values;    /* [d / LANES, padded] */
    vec *queries, *scores; /* [d] and [padded], a query in each lane */
    float *results;        /* [N, d], which each group adds to */
    float *shares;         /* [N], the weight of each of a token's results */
    int32_t *in_order;     /* [N], from 0 up */
} Head;

/* The tokens that attend to each other. A window has a bias for each pair, a cluster looks it up by their offset,
 * and a plain ViT has none. */
typedef struct {
    const int32_t *queries, *keys;
    const float *pair_bias, *table_centre;
    const int32_t *codes;
} Group;

static int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

static int64_t lanes_from(int64_t first, int64_t count) { return count - first < LANES ? count - first : LANES; }

/* Up to LANES rows, to a vector for each channel with a row in each lane. Then no sum has to cross lanes. */
static void transpose(const float *rows, int64_t stride, const int32_t *which, int64_t count, int64_t d, vec *out) {
    for (int64_t c = 0; c < d; c += LANES) {
        vec block[LANES], mixed[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) block[i] = AT(rows + which[i < count ? i : 0] * stride + c);
#pragma GCC unroll 4
        for (int round = 1; round < LANES; round *= 2) { /* so many perfect shuffles make a transpose */
            for (int i = 0; i < LANES / 2; i++) interleave(block[i], block[i + LANES / 2], mixed + 2 * i);
            for (int i = 0; i < LANES; i++) block[i] = mixed[i];
        }
        for (int i = 0; i < LANES; i++) out[c + i] = block[i];
    }
}

/* Each key's product with the queries. */
static void score(const Head *h) {
    for (int64_t key = 0; key < h->size; key += TILE) {
        vec sums[TILE] = {0};
        for (int64_t part = 0; part < h->d / LANES; part++) {
            const float *keys = (const float *)(h->keys + part * h->padded + key);
            for (int c = 0; c < LANES; c++)
                for (int i = 0; i < TILE; i++) sums[i] += keys[i * LANES + c] * h->queries[part * LANES + c];
        }
        for (int i = 0; i < TILE; i++) h->scores[key + i] = sums[i];
    }
}

/* Leaves the softmax's numerators in `scores`, and returns its denominators. */
static vec weigh(const Head *h, const Group *g, int64_t first, ivec codes) {
    int64_t size = h->size;
    vec *scores = h->scores, highest = splat(-INFINITY), sums = {0};
    for (int64_t key = 0; key < size; key++) {
        if (g->pair_bias) scores[key] += AT(g->pair_bias + key * round_up(size, STEP) + first);
        if (g->codes) scores[key] += gather(g->table_centre - g->codes[g->keys[key]], codes);
        highest = at_least(highest, scores[key]);
    }
    for (int64_t key = 0; key < size; key += TOGETHER) {
        vec x[TOGETHER]; /* it stops at 2^-64, so that no later product is denormal, which would be slow */
        EACH(i) x[i] = at_least(splat(-64), (scores[key + i] - highest) * LOG2_E);
        power_of_two(x);
        EACH(i) if (key + i < size) sums += scores[key + i] = x[i];
    }
    return sums;
}

static void add_results(Head h, const int32_t *tokens, int64_t count, vec denominators) {
    const float *weights = (const float *)h.scores;
    vec scales = 1 / denominators;
    for (int64_t lane = 0; lane < count; lane++) scales[lane] *= h.shares[tokens[lane]];
    for (int64_t lane = 0; lane < count; lane += TILE)
        for (int64_t part = 0; part < h.d / LANES; part++) {
            vec sums[TILE] = {0};
            for (int64_t key = 0; key < h.size; key++)
                for (int i = 0; i < TILE; i++)
                    sums[i] += weights[key * LANES + lane + i] * h.values[part * h.padded + key];
#pragma GCC unroll 8
            for (int i = 0; i < TILE; i++)
                if (lane + i < count)
                    AT(h.results + tokens[lane + i] * h.d + part * LANES) += sums[i] * scales[lane + i];
        }
}

static void attend_group(Head h, const Group *g) {
    for (int64_t key = 0; key < h.size; key++)
        for (int64_t part = 0; part < h.d / LANES; part++) {
            h.keys[part * h.padded + key] = AT(h.k + g->keys[key] * h.qk_stride + part * LANES);
            h.values[part * h.padded + key] = AT(h.v + g->keys[key] * h.v_stride + part * LANES);
        }
    for (int64_t first = 0; first < h.size; first += LANES) {
        int64_t count = lanes_from(first, h.size);
        ivec codes = {0};
        for (int64_t lane = 0; g->codes && lane < count; lane++) codes[lane] = g->codes[g->queries[first + lane]];
        transpose(h.q, h.qk_stride, g->queries + first, count, h.d, h.queries);
        score(&h);
        add_results(h, g->queries + first, count, weigh(&h, g, first, codes));
    }
}

/* Integers that sort as the floats do. */
static ivec ranks_of(vec x) { return (ivec)x ^ ((ivec)x >> 31 & INT32_MAX); }

/* The places of the k highest ranks, the first among equals. It finds the k-th by bisection, without sorting.
 * The last vector's spare lanes must hold the lowest integer. */
static void top_k(const ivec *ranks, int32_t n, int32_t k, int32_t *picks) {
    int32_t vectors = round_up(n, LANES) / LANES, taken = 0;
    int64_t threshold = INT32_MIN; /* at least k ranks reach it */
    for (int64_t step = 1LL << 31, count = n; step && count != k; step /= 2) {
        count = 0;
        for (int32_t v = 0; v < vectors; v++) count += __builtin_popcount(lanes_above(ranks[v], threshold + step - 1));
        threshold += step * (count >= k);
    }
    for (int32_t v = 0; v < vectors; v++)
        for (uint32_t lanes = lanes_above(ranks[v], threshold); lanes && taken < k; lanes &= lanes - 1)
            picks[taken++] = v * LANES + __builtin_ctz(lanes);
    for (int32_t i = 0; i < n && taken < k; i++) picks[taken] = i, taken += ((const int32_t *)ranks)[i] == threshold;
}

/* Up to LANES queries or keys, from `first` on: onto the sphere in `units`, and their ranks in each cluster. */
static void route(const Attention *a, Head h, const float *rows, const float *centroids, int64_t first, float *units,
                  ivec *ranks) {
    int64_t d = h.d, count = lanes_from(first, h.tokens);
    vec *x = h.queries, mean = {0}, squares = {0}, scale, tie_break = {0};
    ivec is_token = {0};
    transpose(rows, h.qk_stride, h.in_order + first, count, d, x);
    for (int64_t c = 0; c < d; c += 2) mean += x[c] + x[c + 1];
    mean /= (float)d;
    for (int64_t c = 0; c < d; c++) squares += (x[c] - mean) * (x[c] - mean);
    scale = 1 / WIDE(sqrt)(squares / (float)d + a->sphere.epsilon);
    const float *gain = a->sphere.gain, *shift = a->sphere.shift;
    for (int64_t c = 0; c < d; c++) x[c] = (x[c] - mean) * scale * gain[c] + shift[c];

    for (int64_t lane = 0, token = first; lane < count; lane++, token++) {
        for (int64_t c = 0; c < d; c += LANES)
            AT(units + token * d + c) =
                (AT(rows + token * h.qk_stride + c) - mean[lane]) * scale[lane] * AT(gain + c) + AT(shift + c);
        tie_break[lane] = a->tie_break[token], is_token[lane] = -1;
    }
    for (int64_t cluster = 0; cluster < a->clusters; cluster++) {
        vec sums[4] = {0};
        for (int64_t c = 0; c < d; c += 4)
            for (int i = 0; i < 4; i++) sums[i] += centroids[cluster * d + c + i] * x[c + i];
        ivec found = ranks_of((sums[0] + sums[1]) + (sums[2] + sums[3]) - tie_break);
        ranks[(cluster * round_up(h.tokens, LANES) + first) / LANES] = (found & is_token) | (INT32_MIN & ~is_token);
    }
}

static bool attend_clusters(const Attention *a, Head h, int64_t head) {
    int64_t grid = a->v.grid, tokens = h.tokens, d = h.d, span = 2 * grid - 1, padded = round_up(tokens, LANES);
    /* [2, N, d], and then the integers below */
    float *units = aligned_alloc(sizeof(vec), (2 * d + a->clusters + 3) * padded * sizeof(float));
    if (!units) return false;
    int32_t *ranks = (int32_t *)(units + 2 * tokens * d), *picks = ranks + a->clusters * padded;
    int32_t *codes = picks + 2 * tokens;

    const float *centroids = a->centroids + head * a->clusters * d;
    for (int side = 0; side < 2; side++) {
        for (int64_t first = 0; first < tokens; first += LANES)
            route(a, h, side ? h.k : h.q, centroids, first, units + side * tokens * d, (ivec *)ranks);
        for (int64_t cluster = 0; cluster < a->clusters; cluster++)
            top_k((ivec *)(ranks + cluster * padded), tokens, h.size, picks + side * tokens + cluster * h.size);
        int64_t cluster_heads = a->v.width / d - a->window_heads;
        int64_t *given = a->picks + (side * cluster_heads + head) * tokens;
        for (int64_t i = 0; i < tokens; i++) given[i] = picks[side * tokens + i];
    }

    /* A token's result is the mean over the clusters that picked it as a query. */
    memset(h.shares, 0, tokens * sizeof(float));
    for (int64_t i = 0; i < tokens; i++) h.shares[picks[i]]++;
    for (int64_t token = 0; token < tokens; token++) h.shares[token] = 1 / (h.shares[token] + !h.shares[token]);
    for (int32_t row = 0; row < grid; row++)
        for (int32_t column = 0; column < grid; column++) codes[row * grid + column] = row * span + column;
    h.q = units, h.k = units + tokens * d, h.qk_stride = d;
    const float *centre = a->bias_table + head * span * span + span * span / 2;
    for (int64_t first = 0; first < tokens; first += h.size)
        attend_group(h, &(Group){picks + first, picks + tokens + first, NULL, centre, codes});
    free(units);
    return true;
}

static void attend_windows(const Attention *a, Head h, int64_t head) {
    for (int64_t window = 0; window < a->windows; window++) {
        const int32_t *members = a->members + window * h.size;
        int64_t bias = (window % a->biased_windows * a->window_heads + head) * h.size * round_up(h.size, STEP);
        attend_group(h, &(Group){members, members, a->window_bias + bias, NULL, NULL});
    }
}

/* Gives the head its room. False if memory ran out. */
static bool begin(Head *h) {
    h->padded = round_up(h->size, TILE);
    int64_t d = h->d, group = h->padded * d / LANES;
    int64_t vectors = 2 * group + d + h->padded + round_up((d + 2) * h->tokens, LANES) / LANES;
    if (!(h->keys = aligned_alloc(sizeof(vec), vectors * sizeof(vec)))) return false;
    memset(h->keys, 0, group * sizeof(vec)); /* the padding is computed with, though never used */
    h->values = h->keys + group, h->queries = h->values + group, h->scores = h->queries + d;
    h->results = (float *)(h->scores + h->padded), h->shares = h->results + h->tokens * d;
    h->in_order = (int32_t *)(h->shares + h->tokens);
    for (int32_t token = 0; token < h->tokens; token++) h->shares[token] = 1, h->in_order[token] = token;
    return true;
}

/* Stores the head's results, as channels from `first` on, and frees its room. */
static void finish(Head h, int64_t first, Output out) {
    for (int64_t token = 0; token < h.tokens; token++)
        for (int64_t c = 0; c < h.d; c += LANES) store(out, token, first + c, AT(h.results + token * h.d + c));
    free(h.keys);
}

bool attend(const Attention *a, int64_t head, Output out) {
    int64_t width = a->v.width, tokens = a->v.grid * a->v.grid, first = head * a->d;
    bool windowed = head < a->window_heads, done = true;
    Head h = {a->qk + first, a->qk + width + first, a->v.tokens + first, 2 * width, width, a->d, tokens};
    h.size = windowed ? a->window_size : tokens / a->clusters;
    if (!begin(&h)) return false;
    convolve(&a->v, first, first + h.d, h.results);
    if (windowed)
        attend_windows(a, h, head);
    else
        done = attend_clusters(a, h, head - a->window_heads);
    finish(h, first, out);
    return done;
}

bool attend_all(const float *q, const float *k, const float *v, int64_t tokens, int64_t d, int64_t head, Output out) {
    int64_t first = head * d;
    Head h = {q + first, k + first, v + first, out.width, out.width, d, tokens, .size = tokens};
    if (!begin(&h)) return false;
    memset(h.results, 0, tokens * d * sizeof(float));
    attend_group(h, &(Group){h.in_order, h.in_order});
    finish(h, first, out);
    return true;
}
