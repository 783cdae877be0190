/* The records in which CUDA and HIP take a graph's nodes, so that their headers are not needed. */
#ifndef TESSERA_GRAPH_NODES_H
#define TESSERA_GRAPH_NODES_H

typedef struct {
  unsigned x, y, z;
} Extents;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
  void* function;
  Extents grid, block;
  unsigned shared_bytes;
  void **parameters, **extra, *library_kernel, *context;
} CudaKernelNode;

/* hipKernelNodeParams */
typedef struct {
  Extents block;
  void **extra, *function;
  Extents grid;
  void** parameters;
  unsigned shared_bytes;
} HipKernelNode;

#endif
