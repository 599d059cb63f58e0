/* cuBLAS and cuDNN: handles, versions, and plans that need no workspace. Their headers are not needed for so little. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

typedef void *Handle;

int cublasCreate_v2(Handle *handle) GIVES(handle, new_handle())
int cublasLtCreate(Handle *handle) GIVES(handle, new_handle())
int cublasGetMathMode(Handle handle, int *mode) GIVES(mode, 0)
size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(Handle handle, Handle product, Handle a, Handle b, Handle c, Handle d, Handle preference,
                                   int wanted, void *results, int *found) {
    memset(results, 0, 96); /* one cublasLtMatmulHeuristicResult_t */
    *found = 1;
    return 0;
}

int cudnnCreate(Handle *handle) GIVES(handle, new_handle())
int cudnnBackendCreateDescriptor(int kind, Handle *descriptor) GIVES(descriptor, new_handle())
size_t cudnnGetVersion(void) { return 92400; }
size_t cudnnGetCudartVersion(void) { return 13000; }
const char *cudnnGetErrorString(int status) { return "a null GPU's error"; }

int cudnnGetReductionIndicesSize(Handle handle, Handle reduction, Handle a, Handle c, size_t *size) GIVES(size, 0)
int cudnnGetReductionWorkspaceSize(Handle handle, Handle reduction, Handle a, Handle c, size_t *size) GIVES(size, 0)
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle handle, int mode, int operations, Handle activation, Handle x,
                                                         size_t *size) GIVES(size, 0)
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle handle, int mode, int operations, Handle x, Handle z, Handle y,
                                                             Handle scale, Handle activation, size_t *size) GIVES(size, 0)
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle handle, int mode, int operations, Handle x, Handle y, Handle dy, Handle dz,
                                                      Handle dx, Handle scale, Handle activation, size_t *size) GIVES(size, 0)

/* From cudnn_graph.h. */
enum { ENGINECFG_KNOB_CHOICES = 302, ENGINE_KNOB_INFO = 1302, ENGINE_BEHAVIOR_NOTE = 1305, TYPE_INT64 = 3, TYPE_INT32 = 23 };

/* One engine for every graph, with no knobs, no notes and no workspace. */
int cudnnBackendGetAttribute(Handle descriptor, int attribute, int type, int64_t wanted, int64_t *count, void *values) {
    int is_empty_list = attribute == ENGINECFG_KNOB_CHOICES || (attribute >= ENGINE_KNOB_INFO && attribute <= ENGINE_BEHAVIOR_NOTE);
    if (count) *count = !is_empty_list;
    if (values && wanted && type == TYPE_INT64) *(int64_t *)values = 0;
    if (values && wanted && type == TYPE_INT32) *(int32_t *)values = 0;
    return 0;
}
