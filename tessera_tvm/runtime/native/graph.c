/* Builds a GPU graph node by node, with no stream capture.
 *
 * `tessera_graph_launch` takes the place of the driver's `launch` in a `Device`, whose stream is
 * then a `Builder`. Each node depends on the one before it. Only control flow copies memory, and a
 * model with control flow has no graph.
 */
#include "runtime.h"

#include "graph_nodes.h"

typedef void* Node;

/* gpu/graphs.py mirrors this layout. */
typedef struct {
  void* graph;
  int (*add_kernel)(Node* added, void* graph, const Node* after, size_t count, const void* launch);
  int is_hip;
  Node last;
} Builder;

EXPORT int tessera_graph_launch(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                unsigned block_x, unsigned block_y, unsigned block_z,
                                unsigned shared_bytes, Builder* builder, void** parameters,
                                void** extra) {
  Extents grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  CudaKernelNode cuda = {function, grid, block, shared_bytes, parameters, extra, NULL, NULL};
  HipKernelNode hip = {block, extra, function, grid, parameters, shared_bytes};
  const void* launch = builder->is_hip ? (const void*)&hip : (const void*)&cuda;
  Node last = builder->last;
  return builder->add_kernel(&builder->last, builder->graph, last ? &last : NULL, !!last, launch);
}
