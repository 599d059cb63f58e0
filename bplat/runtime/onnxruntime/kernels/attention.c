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
    float *out;
    int64_t qk_stride, stride, d, size; /* `size` tokens are in a group */
    float *shares;                      /* [N], the weight of each of a token's results */
    float *keys, *values;               /* [size rounded up to TILE, d] */
    vec *queries, *scores;              /* [d] and [size rounded up to TILE], a query in each lane */
} Head;

/* The tokens that attend to each other. A window has a bias for each pair; a cluster looks it up by their offset. */
typedef struct {
    const int32_t *queries, *keys;
    const float *pair_bias, *table_centre;
    const int32_t *codes;
} Group;

static int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

/* Each key's product with the queries. With a query in each lane, the softmax needs no sum across lanes. */
static void score(const Head *h) {
    for (int64_t key = 0; key < h->size; key += TILE) {
        vec sums[TILE] = {0};
        for (int64_t c = 0; c < h->d; c++)
            for (int i = 0; i < TILE; i++) sums[i] += h->keys[(key + i) * h->d + c] * h->queries[c];
        for (int i = 0; i < TILE; i++) h->scores[key + i] = sums[i];
    }
}

/* Leaves the softmax's numerators in `scores`, and returns its denominators. */
static vec weigh(const Head *h, const Group *g, int64_t first, ivec codes) {
    int64_t size = h->size;
    vec *scores = h->scores, highest = splat(-INFINITY), sums = {0};
    for (int64_t key = 0; key < size; key++) {
        scores[key] += g->pair_bias ? AT(g->pair_bias + key * round_up(size, STEP) + first)
                                    : gather(g->table_centre - g->codes[g->keys[key]], codes);
        highest = at_least(highest, scores[key]);
    }
    for (int64_t key = 0; key < size; key++) sums += scores[key] = power_of_two((scores[key] - highest) * LOG2_E);
    return sums;
}

static void add_results(const Head *h, const int32_t *tokens, int64_t count, vec denominators) {
    const float *weights = (const float *)h->scores;
    vec scales = 1 / denominators;
    for (int64_t lane = 0; lane < count; lane += TILE)
        for (int64_t c = 0; c < h->d; c += LANES) {
            vec sums[TILE] = {0};
            for (int64_t key = 0; key < h->size; key++)
                for (int i = 0; i < TILE; i++)
                    sums[i] += weights[key * LANES + lane + i] * AT(h->values + key * h->d + c);
#pragma GCC unroll 8
            for (int i = 0; i < TILE; i++)
                if (lane + i < count) {
                    int32_t token = tokens[lane + i];
                    AT(h->out + token * h->stride + c) += sums[i] * (scales[lane + i] * h->shares[token]);
                }
        }
}

static void attend_group(const Head *h, const Group *g) {
    int64_t d = h->d;
    for (int64_t key = 0; key < h->size; key++) {
        memcpy(h->keys + key * d, h->k + g->keys[key] * h->qk_stride, d * sizeof(float));
        memcpy(h->values + key * d, h->v + g->keys[key] * h->stride, d * sizeof(float));
    }
    for (int64_t first = 0; first < h->size; first += LANES) {
        int64_t count = h->size - first < LANES ? h->size - first : LANES;
        ivec codes = {0};
        for (int64_t lane = 0; lane < count; lane++) {
            int32_t token = g->queries[first + lane];
            const float *query = h->q + token * h->qk_stride;
            float *column = (float *)h->queries + lane;
#pragma GCC unroll 8
            for (int64_t c = 0; c < d; c++) column[c * LANES] = query[c];
            codes[lane] = g->codes ? g->codes[token] : 0;
        }
        score(h);
        add_results(h, g->queries + first, count, weigh(h, g, first, codes));
    }
}

/* An unsigned number that sorts as the float does. */
static uint32_t rank_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The places of the k highest ranks, the first among equals. It finds the threshold bit by bit, without sorting. */
static void top_k(const uint32_t *ranks, int32_t n, int32_t k, int32_t *picks) {
    uint32_t threshold = 0;
    int32_t reached = n;
    for (uint32_t bit = 1u << 31; bit && reached > k; bit >>= 1) {
        int32_t count = 0;
        for (int32_t i = 0; i < n; i++) count += ranks[i] >= (threshold | bit);
        if (count >= k) threshold |= bit, reached = count;
    }
    int32_t taken = 0;
    for (int32_t i = 0; i < n && taken < k; i++) picks[taken] = i, taken += ranks[i] > threshold;
    for (int32_t i = 0; i < n && taken < k; i++) picks[taken] = i, taken += ranks[i] == threshold;
}

static bool attend_clusters(const Attention *a, Head *h, int64_t head) {
    int64_t grid = a->v.grid, tokens = grid * grid, d = h->d, span = 2 * grid - 1;
    float *units = malloc((2 * d + 4) * tokens * sizeof(float)); /* [2, N, d], and then the integers below */
    if (!units) return false;
    int32_t *picks = (int32_t *)(units + 2 * tokens * d), *codes = picks + 2 * tokens;
    uint32_t *ranks = (uint32_t *)(codes + tokens);

    for (int side = 0; side < 2; side++) {
        float *rows = units + side * tokens * d;
        for (int64_t token = 0; token < tokens; token++)
            layer_norm(&a->sphere, (side ? h->k : h->q) + token * h->qk_stride, d, rows + token * d);
        for (int64_t cluster = 0; cluster < a->clusters; cluster++) {
            const float *centroid = a->centroids + (head * a->clusters + cluster) * d;
            for (int64_t token = 0; token < tokens; token++) {
                vec products = {0};
                for (int64_t c = 0; c < d; c += LANES) products += AT(centroid + c) * AT(rows + token * d + c);
                ranks[token] = rank_of(total(products) - a->tie_break[token]);
            }
            top_k(ranks, tokens, h->size, picks + side * tokens + cluster * h->size);
        }
        int64_t cluster_heads = a->v.width / d - a->window_heads;
        int64_t *given = a->picks + (side * cluster_heads + head) * tokens;
        for (int64_t i = 0; i < tokens; i++) given[i] = picks[side * tokens + i];
    }

    /* A token's result is the mean over the clusters that picked it as a query. */
    memset(h->shares, 0, tokens * sizeof(float));
    for (int64_t i = 0; i < tokens; i++) h->shares[picks[i]]++;
    for (int32_t token = 0; token < tokens; token++) {
        h->shares[token] = h->shares[token] > 1 ? 1 / h->shares[token] : 1;
        codes[token] = token + token / (int32_t)grid * (grid - 1);
    }
    h->q = units, h->k = units + tokens * d, h->qk_stride = d;
    const float *centre = a->bias_table + head * span * span + span * span / 2;
    for (int64_t first = 0; first < tokens; first += h->size)
        attend_group(h, &(Group){picks + first, picks + tokens + first, NULL, centre, codes});
    free(units);
    return true;
}

static void attend_windows(const Attention *a, const Head *h, int64_t head) {
    for (int64_t token = 0; token < a->windows * h->size; token++) h->shares[token] = 1;
    for (int64_t window = 0; window < a->windows; window++) {
        const int32_t *members = a->members + window * h->size;
        int64_t bias = (window % a->biased_windows * a->window_heads + head) * h->size * round_up(h->size, STEP);
        attend_group(h, &(Group){members, members, a->window_bias + bias, NULL, NULL});
    }
}

bool attend(const Attention *a, int64_t head, float *out) {
    int64_t width = a->v.width, tokens = a->v.grid * a->v.grid, d = a->d, first = head * d;
    for (int64_t row = 0; row < a->v.grid; row++) convolve(&a->v, row, first, first + d, out);

    bool windowed = head < a->window_heads, done = true;
    int64_t size = windowed ? a->window_size : tokens / a->clusters, rows = round_up(size, TILE);
    size_t bytes = round_up(2 * rows * d + (d + rows) * LANES + tokens, LANES) * sizeof(float);
    float *room = aligned_alloc(sizeof(vec), bytes);
    if (!room) return false;
    memset(room, 0, bytes); /* the padding is computed with, though never used */
    Head h = {.q = a->qk + first, .k = a->qk + width + first, .v = a->v.tokens + first, .out = out + first};
    h.qk_stride = 2 * width, h.stride = width, h.d = d, h.size = size;
    h.keys = room, h.values = h.keys + rows * d;
    h.queries = (vec *)(h.values + rows * d), h.scores = h.queries + d, h.shares = (float *)(h.scores + rows);
    if (windowed)
        attend_windows(a, &h, head);
    else
        done = attend_clusters(a, &h, head - a->window_heads);
    free(room);
    return done;
}
