/* HIP's interface on top of the emulated CUDA driver, with HIP's last error for each thread. */
#include <stddef.h>

#include "graph_nodes.h"

typedef void* P;
static _Thread_local int last_error;
static int noted(int code) { return code ? last_error = code : 0; }

int hipPeekAtLastError(void) { return last_error; }
int hipGetLastError(void) {
  int code = last_error;
  return last_error = 0, code;
}

#define SAME(hip, cuda, parameters, ...) \
  int cuda();                            \
  int hip parameters { return noted(cuda(__VA_ARGS__)); }
#define ONE(hip, cuda) SAME(hip, cuda, (P a), a)
#define TWO(hip, cuda) SAME(hip, cuda, (P a, P b), a, b)
#define THREE(hip, cuda) SAME(hip, cuda, (P a, P b, P c), a, b, c)
#define FOUR(hip, cuda) SAME(hip, cuda, (P a, P b, P c, P d), a, b, c, d)

int hipGetDevice(int* device) { return *device = 0; }
ONE(hipSetDevice, cuCtxPushCurrent_v2)
ONE(hipInit, cuInit)
TWO(hipDrvGetErrorString, cuGetErrorString)
TWO(hipDeviceGet, cuDeviceGet)
TWO(hipModuleLoadData, cuModuleLoadData)
ONE(hipModuleUnload, cuModuleUnload)
THREE(hipModuleGetFunction, cuModuleGetFunction)
SAME(hipModuleLaunchKernel, cuLaunchKernel, (P a, P b, P c, P d, P e, P f, P g, P h, P i, P j, P k),
     a, b, c, d, e, f, g, h, i, j, k)
TWO(hipMemGetInfo, cuMemGetInfo_v2)
TWO(hipMalloc, cuMemAlloc_v2)
ONE(hipFree, cuMemFree_v2)
FOUR(hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2)
FOUR(hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2)
FOUR(hipMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2)
ONE(hipStreamSynchronize, cuStreamSynchronize)
THREE(hipStreamWaitEvent, cuStreamWaitEvent)
TWO(hipEventCreateWithFlags, cuEventCreate)
TWO(hipEventRecord, cuEventRecord)
ONE(hipEventQuery, cuEventQuery)
ONE(hipEventSynchronize, cuEventSynchronize)
ONE(hipEventDestroy, cuEventDestroy_v2)
THREE(hipStreamGetCaptureInfo, cuStreamGetCaptureInfo_v3)
ONE(hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
TWO(hipGraphCreate, cuGraphCreate)
THREE(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags)
TWO(hipGraphLaunch, cuGraphLaunch)
ONE(hipGraphDestroy, cuGraphDestroy)
ONE(hipGraphExecDestroy, cuGraphExecDestroy)

int cuGraphAddKernelNode_v2();

int hipGraphAddKernelNode(P node, P graph, P after, size_t count, const HipKernelNode* x) {
  CudaKernelNode launch = {x->function, x->grid, x->block, x->shared_bytes, x->parameters};
  return noted(cuGraphAddKernelNode_v2(node, graph, after, count, &launch));
}
