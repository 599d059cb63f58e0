/* What a custom operator needs of ONNX Runtime's C interface, whose header is not in its wheels.
 * The interface is a table of functions that later releases only add to. A status is NULL on success. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define API_VERSION 17      /* the first with ParallelFor */
#define OPERATOR_VERSION 16 /* the first whose operators return a status */

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { ONNX_FLOAT = 1, ONNX_UINT8 = 2, ONNX_INT32 = 6, ONNX_INT64 = 7 };

typedef void *Status;
typedef void (*const *Api)(void);
typedef struct {
    Api (*get)(uint32_t version);
} ApiBase;

#define CALL(place, ...) ((Status (*)(__VA_ARGS__))api[place])
#define CreateStatus CALL(0, int, const char *)
#define CreateCustomOpDomain CALL(26, const char *, void **)
#define CustomOpDomain_Add CALL(27, void *, const void *)
#define AddCustomOpDomain CALL(28, void *, void *)
#define GetTensorMutableData CALL(51, void *, void **)
#define GetDimensionsCount CALL(61, void *, size_t *)
#define GetDimensions CALL(62, void *, int64_t *, size_t)
#define GetTensorTypeAndShape CALL(65, void *, void **)
#define KernelContext_GetInput CALL(90, void *, size_t, void **)
#define KernelContext_GetOutput CALL(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseTensorTypeAndShapeInfo ((void (*)(void *))api[99])
#define KernelContext_ParallelFor CALL(274, void *, void (*)(void *, size_t), size_t, size_t, void *)

/* OrtCustomOp, as far as OPERATOR_VERSION has it. */
typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    void *old_create;
    const char *(*name)(const CustomOp *);
    const char *(*provider)(const CustomOp *);
    int (*input_type)(const CustomOp *, size_t);
    size_t (*inputs)(const CustomOp *);
    int (*output_type)(const CustomOp *, size_t);
    size_t (*outputs)(const CustomOp *);
    void *old_compute;
    void (*destroy)(void *kernel);
    int (*input_optional)(const CustomOp *, size_t);
    int (*output_optional)(const CustomOp *, size_t);
    int (*input_memory)(const CustomOp *, size_t);
    void *variadic[4];
    Status (*create)(const CustomOp *, Api, const void *info, void **kernel);
    Status (*compute)(void *kernel, void *context);
};
