/* The kernels as ONNX Runtime operators. A graph is a user's file, so every shape and index is checked here.
 * Each operator reads its first input as rows, and writes as many. After its own inputs it takes those of an Output.
 * An output's type is fixed, so each has a twin whose name ends in ToBytes. */
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"
#include "onnxruntime.h"

#define OUTPUT_INPUTS 5 /* gelu, residual, gain, shift and step, each of which may be left out */
#define MOST_INPUTS (11 + OUTPUT_INPUTS)
#define ROWS 16 /* in one task of a row-wise operator: few enough that threads can share a small image */
#define MOST_GRID 1024 /* so that token numbers and offsets fit 32 bits */
#define TRY(call)                  \
    do {                           \
        Status status = (call);    \
        if (status) return status; \
    } while (0)

static Api api;

typedef struct {
    void *data;
    size_t rank;
    int64_t shape[4], count;
} Tensor;

typedef struct {
    Tensor in[MOST_INPUTS];
    int64_t rows, width, tasks;
    Output out;
    bool takes_gelu;
    int64_t *picks, picks_shape[5];
    atomic_bool out_of_memory;
} Call;

typedef struct {
    CustomOp op;
    const char *name;
    bool gives_bytes;
    const char *types;    /* a letter for each of its own inputs: f for float, i for int32, b for uint8 */
    bool (*plan)(Call *); /* whether the inputs fit; may change `out.width` and `tasks` */
    void (*task)(void *call, size_t index);
    bool gives_picks; /* as a second output */
} Operator;

static int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static const float *row_of(const Call *c, int64_t row) { return (const float *)c->in[0].data + row * c->width; }

static Output output_from(const Call *c, int64_t row) {
    Output out = c->out;
    out.data = (char *)out.data + row * out.width * (out.as_bytes ? 1 : sizeof(float));
    if (out.residual) out.residual += row * out.width;
    return out;
}

/* Gelu(x) */

static bool plan_gelu(Call *c) { return true; }

static void run_gelu(void *call, size_t task) {
    int64_t row = task * ROWS;
    Call *c = call;
    activate(row_of(c, row), least(ROWS, c->rows - row), output_from(c, row));
}

/* Norm(x, gain, shift, epsilon) */

static bool is_norm(const Tensor *in, int64_t width) {
    return in[0].count == width && in[1].count == width && in[2].count == 1;
}
static Norm as_norm(const Tensor *in) { return (Norm){in[0].data, in[1].data, *(float *)in[2].data}; }
static bool plan_norm(Call *c) { return is_norm(c->in + 1, c->width); }

static void run_norm(void *call, size_t task) {
    int64_t row = task * ROWS;
    Call *c = call;
    layer_norm(as_norm(c->in + 1), row_of(c, row), least(ROWS, c->rows - row), output_from(c, row));
}

/* Avx2Product and VnniProduct(bytes, and then these, whose shapes kernels.h gives) */

enum { SCALES = 1, BIAS, WEIGHTS, PLACES, BOUNDS };

static bool all_within(const Tensor *indices, int64_t most) {
    for (int64_t i = 0; i < indices->count; i++)
        if (((int32_t *)indices->data)[i] < 0 || ((int32_t *)indices->data)[i] > most) return false;
    return true;
}

static bool plan_product(Call *c, int64_t rows) {
    c->out.width = c->in[SCALES].count, c->takes_gelu = true;
    c->tasks = divide_up(c->rows, rows) * divide_up(c->out.width, COLUMNS);
    return c->in[BIAS].count == c->out.width;
}

/* A task's part of the product, and where it goes. */
static Product product_of(const Call *c, size_t task, int64_t rows, Output *out) {
    int64_t across = divide_up(c->out.width, COLUMNS), row = task / across * rows, first = task % across * COLUMNS;
    *out = output_from(c, row);
    return (Product){
        .bytes = (uint8_t *)c->in[0].data + row * c->width,
        .rows = least(rows, c->rows - row),
        .inputs = c->width,
        .first = first,
        .last = least(first + COLUMNS, c->out.width),
        .scales = c->in[SCALES].data,
        .bias = c->in[BIAS].data,
    };
}

static bool plan_avx2(Call *c) {
    const Tensor *in = c->in;
    return plan_product(c, AVX2_ROWS) && c->out.width == (in[BOUNDS].count - 1) * STEP &&
           in[WEIGHTS].count * sizeof(int32_t) == in[PLACES].count * sizeof(Piece) &&
           all_within(in + PLACES, c->width / STEP - 1) && all_within(in + BOUNDS, in[PLACES].count);
}

static void run_avx2(void *call, size_t task) {
    Call *c = call;
    Output out;
    Product product = product_of(c, task, AVX2_ROWS, &out);
    multiply_avx2(product, c->in[WEIGHTS].data, c->in[PLACES].data, c->in[BOUNDS].data, out);
}

#ifdef __AVX512F__
static bool plan_vnni(Call *c) {
    return __builtin_cpu_supports("avx512vnni") && plan_product(c, VNNI_ROWS) && c->out.width % COLUMNS == 0 &&
           c->in[WEIGHTS].count == c->out.width * (1 + c->width / 4);
}

static void run_vnni(void *call, size_t task) {
    Call *c = call;
    Output out;
    Product product = product_of(c, task, VNNI_ROWS, &out);
    multiply_vnni(product, c->in[WEIGHTS].data, out);
}
#endif

/* Mix(u [batch, grid, grid, width], taps) */

static bool plan_mix(Call *c) {
    const int64_t *shape = c->in[0].shape;
    c->tasks = shape[0] * shape[1];
    return c->in[0].rank == 4 && shape[1] == shape[2] && shape[1] <= MOST_GRID && c->in[1].count == TAPS * c->width;
}

static Depthwise image_of(const Call *c, int64_t image) {
    int64_t grid = c->in[0].shape[1];
    return (Depthwise){row_of(c, image * grid * grid), c->in[1].data, grid, c->width};
}

static void run_mix(void *call, size_t task) {
    Call *c = call;
    int64_t grid = c->in[0].shape[1], image = task / grid;
    Depthwise u = image_of(c, image);
    mix(&u, task % grid, output_from(c, image * grid * grid));
}

/* Attend(v [batch, grid, grid, width], taps, and then these, whose shapes kernels.h gives) */

enum { QK = 2, MEMBERS, WINDOW_BIAS, CENTROIDS, TIE_BREAK, BIAS_TABLE, SPHERE };

static bool plan_attend(Call *c) {
    const Tensor *in = c->in, *members = in + MEMBERS, *bias = in + WINDOW_BIAS, *centroids = in + CENTROIDS;
    if (!plan_mix(c) || members->rank != 2 || bias->rank != 4 || centroids->rank != 3) return false;
    int64_t grid = in[0].shape[1], tokens = grid * grid, size = members->shape[1], d = centroids->shape[2];
    int64_t heads = bias->shape[1] + centroids->shape[0];
    c->tasks = in[0].shape[0] * heads;
    if (!all_within(members, tokens - 1)) return false;
    int64_t picks_shape[] = {in[0].shape[0], 2, centroids->shape[0], centroids->shape[1], tokens / centroids->shape[1]};
    memcpy(c->picks_shape, picks_shape, sizeof picks_shape);
    return in[QK].count == 2 * in[0].count && d % STEP == 0 && heads * d == c->width && members->count == tokens &&
           bias->shape[2] == size && bias->shape[3] == (size + STEP - 1) / STEP * STEP &&
           tokens % centroids->shape[1] == 0 && in[TIE_BREAK].count == tokens && is_norm(in + SPHERE, d) &&
           in[BIAS_TABLE].count == centroids->shape[0] * (2 * grid - 1) * (2 * grid - 1);
}

static void run_attend(void *call, size_t task) {
    Call *c = call;
    const Tensor *in = c->in;
    int64_t d = in[CENTROIDS].shape[2], heads = c->width / d, image = task / heads;
    int64_t row = image * in[MEMBERS].count;
    Attention attention = {
        .qk = (float *)in[QK].data + 2 * row * c->width,
        .v = image_of(c, image),
        .d = d,
        .window_heads = in[WINDOW_BIAS].shape[1],
        .windows = in[MEMBERS].shape[0],
        .window_size = in[MEMBERS].shape[1],
        .biased_windows = in[WINDOW_BIAS].shape[0],
        .members = in[MEMBERS].data,
        .window_bias = in[WINDOW_BIAS].data,
        .clusters = in[CENTROIDS].shape[1],
        .sphere = as_norm(in + SPHERE),
        .centroids = in[CENTROIDS].data,
        .tie_break = in[TIE_BREAK].data,
        .bias_table = in[BIAS_TABLE].data,
        .picks = c->picks + image * 2 * in[CENTROIDS].shape[0] * in[MEMBERS].count,
    };
    if (!attend(&attention, task % heads, output_from(c, row))) c->out_of_memory = true;
}

/* AttendAll(q, k, v), each [batch, tokens, heads, d] */

static bool plan_attend_all(Call *c) {
    const Tensor *in = c->in;
    c->tasks = in[0].shape[0] * in[0].shape[2];
    c->rows = in[0].shape[0] * in[0].shape[1];
    c->out.width = c->width = in[0].shape[2] * in[0].shape[3];
    return in[0].rank == 4 && in[0].shape[1] <= MOST_GRID * MOST_GRID && in[1].count == in[0].count &&
           in[2].count == in[0].count;
}

static void run_attend_all(void *call, size_t task) {
    Call *c = call;
    int64_t tokens = c->in[0].shape[1], heads = c->in[0].shape[2], row = task / heads * tokens, at = row * c->width;
    const float *q = c->in[0].data, *k = c->in[1].data, *v = c->in[2].data;
    if (!attend_all(q + at, k + at, v + at, tokens, c->width / heads, task % heads, output_from(c, row)))
        c->out_of_memory = true;
}

/* What all of them share */

static Status refuse(void) { return CreateStatus(ORT_INVALID_ARGUMENT, "the inputs' shapes do not fit this operator"); }

static Status read_input(void *context, size_t index, Tensor *tensor) {
    void *value, *info;
    TRY(KernelContext_GetInput(context, index, &value));
    if (!value) return NULL; /* one that is left out: ONNX Runtime has checked that it may be */
    TRY(GetTensorMutableData(value, &tensor->data));
    TRY(GetTensorTypeAndShape(value, &info));
    Status status = GetDimensionsCount(info, &tensor->rank);
    if (!status) status = tensor->rank <= 4 ? GetDimensions(info, tensor->shape, tensor->rank) : refuse();
    ReleaseTensorTypeAndShapeInfo(info);
    if (status) return status;
    tensor->count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->count *= tensor->shape[axis];
    return tensor->count ? NULL : refuse();
}

static bool plan_output(Call *c, const Tensor *in, bool gives_bytes) {
    const Tensor *gelu = in, *residual = in + 1, *gain = in + 2, *shift = in + 3, *step = in + 4;
    Output *out = &c->out;
    out->gelu = gelu->count, out->residual = residual->data, out->gain = gain->data, out->shift = shift->data;
    out->as_bytes = gives_bytes, out->scale = step->count ? 1 / *(float *)step->data : 0;
    if (gelu->count && !c->takes_gelu) return false;
    if (residual->count && residual->count != c->rows * out->width) return false;
    if (gain->count && !(gives_bytes && gain->count == out->width)) return false;
    return shift->count == gain->count && step->count == gives_bytes;
}

static Status compute(void *kernel, void *context) {
    const Operator *self = kernel;
    Call call = {0};
    size_t own = strlen(self->types);
    for (size_t index = 0; index < own + OUTPUT_INPUTS; index++) TRY(read_input(context, index, call.in + index));
    if (!call.in[0].rank) return refuse();
    call.out.width = call.width = call.in[0].shape[call.in[0].rank - 1];
    call.rows = call.in[0].count / call.width;
    call.tasks = divide_up(call.rows, ROWS);
    if (call.width % STEP || !self->plan(&call)) return refuse();
    if (!plan_output(&call, call.in + own, self->gives_bytes)) return refuse();

    void *output, *picks;
    TRY(KernelContext_GetOutput(context, 0, (int64_t[]){call.rows, call.out.width}, 2, &output));
    TRY(GetTensorMutableData(output, &call.out.data));
    if (self->gives_picks) {
        TRY(KernelContext_GetOutput(context, 1, call.picks_shape, 5, &output));
        TRY(GetTensorMutableData(output, &picks));
        call.picks = picks;
    }
    TRY(KernelContext_ParallelFor(context, self->task, call.tasks, 0, &call));
    return call.out_of_memory ? CreateStatus(ORT_FAIL, "out of memory") : NULL;
}

static const char *name(const CustomOp *op) { return ((const Operator *)op)->name; }
static const char *provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static size_t inputs(const CustomOp *op) { return strlen(((const Operator *)op)->types) + OUTPUT_INPUTS; }
static int is_optional(const CustomOp *op, size_t i) { return i + OUTPUT_INPUTS >= inputs(op); }
static int input_type(const CustomOp *op, size_t i) {
    char letter = is_optional(op, i) ? 'f' : ((const Operator *)op)->types[i];
    return letter == 'i' ? ONNX_INT32 : letter == 'b' ? ONNX_UINT8 : ONNX_FLOAT;
}
static size_t outputs(const CustomOp *op) { return 1 + ((const Operator *)op)->gives_picks; }
static int output_type(const CustomOp *op, size_t i) {
    return i ? ONNX_INT64 : ((const Operator *)op)->gives_bytes ? ONNX_UINT8 : ONNX_FLOAT;
}
static int no(const CustomOp *op, size_t i) { return 0; }
static Status create(const CustomOp *op, Api given, const void *info, void **kernel) {
    return *kernel = (void *)op, NULL;
}
static void destroy(void *kernel) {}

#define SHARED                                                                                                    \
    {                                                                                                             \
        OPERATOR_VERSION, NULL, name, provider, input_type, inputs, output_type, outputs, NULL, destroy,          \
            is_optional, no, no, {0}, create, compute                                                             \
    }
#define TWINS(name, ...) {SHARED, name, false, __VA_ARGS__}, {SHARED, name "ToBytes", true, __VA_ARGS__}

static const Operator OPERATORS[] = {
    TWINS("Gelu", "f", plan_gelu, run_gelu),
    TWINS("Norm", "ffff", plan_norm, run_norm),
    TWINS("Mix", "ff", plan_mix, run_mix),
    TWINS("Attend", "fffifffffff", plan_attend, run_attend, .gives_picks = true),
    TWINS("AttendAll", "fff", plan_attend_all, run_attend_all),
    TWINS("Avx2Product", "bffiii", plan_avx2, run_avx2),
#ifdef __AVX512F__
    TWINS("VnniProduct", "bffi", plan_vnni, run_vnni),
#endif
};

__attribute__((visibility("default"))) Status RegisterCustomOps(void *options, const ApiBase *base) {
    api = base->get(API_VERSION);
    void *domain; /* it must outlive every session made from these options, so its few bytes are never freed */
    TRY(CreateCustomOpDomain("bplat", &domain));
    for (size_t i = 0; i < sizeof OPERATORS / sizeof *OPERATORS; i++) TRY(CustomOpDomain_Add(domain, OPERATORS + i));
    return AddCustomOpDomain(options, domain);
}
