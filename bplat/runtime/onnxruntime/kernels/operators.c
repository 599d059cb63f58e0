/* The kernels as ONNX Runtime operators. A graph is a user's file, so every shape and index is checked here.
 * Each operator reads its first input as rows, and writes as many. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "onnxruntime.h"

#define MOST_INPUTS 11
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
    int64_t rows, width, outputs, tasks;
    float *out;
    uint8_t *bytes; /* the first input, quantised */
    int64_t *picks, picks_shape[5];
    atomic_bool out_of_memory;
} Call;

typedef struct {
    CustomOp op;
    const char *name;
    const char *types;    /* a letter for each input: f for float, i for int32 */
    bool (*plan)(Call *); /* whether the inputs fit; may change `outputs` and `tasks` */
    void (*task)(void *call, size_t index);
    bool gives_picks;                           /* as a second output */
    void (*quantise)(void *call, size_t block); /* if given, fills `bytes` before the tasks, ROWS rows at a time */
} Operator;

static int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
static int64_t last_row(const Call *c, size_t task) {
    return (int64_t)(task + 1) * ROWS < c->rows ? (int64_t)(task + 1) * ROWS : c->rows;
}
static const float *row_of(const Call *c, int64_t row) { return (const float *)c->in[0].data + row * c->width; }

/* Gelu(x) */

static bool plan_gelu(Call *c) { return true; }

static void run_gelu(void *call, size_t task) {
    Call *c = call;
    int64_t first = task * ROWS;
    activate(row_of(c, first), (last_row(c, task) - first) * c->width, c->out + first * c->width);
}

/* Norm(x, gain, shift, epsilon) */

static bool is_norm(const Tensor *in, int64_t width) {
    return in[0].count == width && in[1].count == width && in[2].count == 1;
}
static Norm as_norm(const Tensor *in) { return (Norm){in[0].data, in[1].data, *(float *)in[2].data}; }
static bool plan_norm(Call *c) { return is_norm(c->in + 1, c->width); }

static void run_norm(void *call, size_t task) {
    Call *c = call;
    Norm norm = as_norm(c->in + 1);
    for (int64_t row = task * ROWS; row < last_row(c, task); row++)
        layer_norm(&norm, row_of(c, row), c->width, c->out + row * c->width);
}

/* Linear(x, and then these, whose shapes kernels.h gives) */

enum { INPUT_STEP = 1, SCALES, BIAS, PIECES, PLACES, BOUNDS };

static bool all_within(const Tensor *indices, int64_t most) {
    for (int64_t i = 0; i < indices->count; i++)
        if (((int32_t *)indices->data)[i] < 0 || ((int32_t *)indices->data)[i] > most) return false;
    return true;
}

static bool plan_linear(Call *c) {
    const Tensor *in = c->in;
    c->outputs = (in[BOUNDS].count - 1) * STEP;
    c->tasks *= divide_up(c->outputs, COLUMNS);
    return in[INPUT_STEP].count == 1 && in[SCALES].count == c->outputs && in[BIAS].count == c->outputs &&
           in[PIECES].count * sizeof(int32_t) == in[PLACES].count * sizeof(Piece) &&
           all_within(in + PLACES, c->width / STEP - 1) && all_within(in + BOUNDS, in[PLACES].count);
}

static Linear as_linear(const Call *c) {
    const Tensor *in = c->in;
    return (Linear){
        .inputs = c->width,
        .outputs = c->outputs,
        .step = *(float *)in[INPUT_STEP].data,
        .scales = in[SCALES].data,
        .bias = in[BIAS].data,
        .pieces = in[PIECES].data,
        .places = in[PLACES].data,
        .bounds = in[BOUNDS].data,
    };
}

static void quantise_linear(void *call, size_t block) {
    Call *c = call;
    Linear layer = as_linear(c);
    int64_t row = block * ROWS;
    quantise_rows(&layer, row_of(c, row), last_row(c, block) - row, c->bytes + row * c->width);
}

static void run_linear(void *call, size_t task) {
    Call *c = call;
    Linear layer = as_linear(c);
    int64_t across = divide_up(c->outputs, COLUMNS), block = task / across, row = block * ROWS;
    int64_t first = task % across * COLUMNS, last = first + COLUMNS < c->outputs ? first + COLUMNS : c->outputs;
    linear(&layer, c->bytes + row * c->width, last_row(c, block) - row, first, last, c->out + row * c->outputs);
}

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
    mix(&u, task % grid, c->out + image * grid * grid * c->width);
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
    int64_t before = image * in[MEMBERS].count * c->width;
    Attention attention = {
        .qk = (float *)in[QK].data + 2 * before,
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
    if (!attend(&attention, task % heads, c->out + before)) c->out_of_memory = true;
}

/* What all of them share */

static Status refuse(void) { return CreateStatus(ORT_INVALID_ARGUMENT, "the inputs' shapes do not fit this operator"); }

static Status read_input(void *context, size_t index, Tensor *tensor) {
    void *value, *info;
    TRY(KernelContext_GetInput(context, index, &value));
    if (!value) return refuse();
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

static Status out_of_memory(void) { return CreateStatus(ORT_FAIL, "out of memory"); }

static Status run_tasks(const Operator *self, void *context, Call *call) {
    if (self->quantise) {
        call->bytes = malloc(call->in[0].count);
        if (!call->bytes) return out_of_memory();
        TRY(KernelContext_ParallelFor(context, self->quantise, divide_up(call->rows, ROWS), 0, call));
    }
    TRY(KernelContext_ParallelFor(context, self->task, call->tasks, 0, call));
    return call->out_of_memory ? out_of_memory() : NULL;
}

static Status compute(void *kernel, void *context) {
    const Operator *self = kernel;
    Call call = {0};
    for (size_t index = 0; self->types[index]; index++) TRY(read_input(context, index, call.in + index));
    if (!call.in[0].rank) return refuse();
    call.outputs = call.width = call.in[0].shape[call.in[0].rank - 1];
    call.rows = call.in[0].count / call.width;
    call.tasks = divide_up(call.rows, ROWS);
    if (call.width % STEP || !self->plan(&call)) return refuse();

    void *output, *data;
    TRY(KernelContext_GetOutput(context, 0, (int64_t[]){call.rows, call.outputs}, 2, &output));
    TRY(GetTensorMutableData(output, &data));
    call.out = data;
    if (self->gives_picks) {
        TRY(KernelContext_GetOutput(context, 1, call.picks_shape, 5, &output));
        TRY(GetTensorMutableData(output, &data));
        call.picks = data;
    }
    Status status = run_tasks(self, context, &call);
    free(call.bytes);
    return status;
}

static const char *name(const CustomOp *op) { return ((const Operator *)op)->name; }
static const char *provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static size_t inputs(const CustomOp *op) { return strlen(((const Operator *)op)->types); }
static int input_type(const CustomOp *op, size_t i) {
    return ((const Operator *)op)->types[i] == 'i' ? ONNX_INT32 : ONNX_FLOAT;
}
static size_t outputs(const CustomOp *op) { return 1 + ((const Operator *)op)->gives_picks; }
static int output_type(const CustomOp *op, size_t i) { return i ? ONNX_INT64 : ONNX_FLOAT; }
static int no(const CustomOp *op, size_t i) { return 0; }
static Status create(const CustomOp *op, Api given, const void *info, void **kernel) {
    return *kernel = (void *)op, NULL;
}
static void destroy(void *kernel) {}

#define SHARED                                                                                                       \
    {                                                                                                                \
        OPERATOR_VERSION, NULL, name, provider, input_type, inputs, output_type, outputs, NULL, destroy, no, no, no, \
            {0}, create, compute                                                                                     \
    }

static const Operator OPERATORS[] = {
    {SHARED, "Gelu", "f", plan_gelu, run_gelu},
    {SHARED, "Norm", "ffff", plan_norm, run_norm},
    {SHARED, "Linear", "ffffiii", plan_linear, run_linear, .quantise = quantise_linear},
    {SHARED, "Mix", "ff", plan_mix, run_mix},
    {SHARED, "Attend", "fffifffffff", plan_attend, run_attend, .gives_picks = true},
};

__attribute__((visibility("default"))) Status RegisterCustomOps(void *options, const ApiBase *base) {
    api = base->get(API_VERSION);
    void *domain; /* it must outlive every session made from these options, so its few bytes are never freed */
    TRY(CreateCustomOpDomain("bplat", &domain));
    for (size_t i = 0; i < sizeof OPERATORS / sizeof *OPERATORS; i++) TRY(CustomOpDomain_Add(domain, OPERATORS + i));
    return AddCustomOpDomain(options, domain);
}
