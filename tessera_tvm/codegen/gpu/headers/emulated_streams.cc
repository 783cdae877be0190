// The emulated driver's streams, events, stream capture and graphs.
//
// Work is done as it is submitted, so a missing event would change no result. Instead, each stream
// has a vector clock, and work fails if it conflicts with another stream's that may still be running.

namespace {

enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

// A kernel launch.
struct Node {
  Node* next;
  const Entry* kernel;
  int blocks, shared_bytes;
  i64 arguments[];
};

struct Graph {
  Node *first, *last;
};

struct Stream {
  bool exists, is_blocking, is_invalidated;
  Clock after;     // what its next work comes after
  Graph* capture;  // set while it is captured
  u64 capture_id;
  int capture_mode;
  pthread_t capturer;
};

struct Event {
  bool is_recorded;
  u64 capture_id;  // of the capture in which it was last recorded, or 0
  Clock after;
};

Stream streams[MAX_STREAMS] = {{true}};  // the first is the default stream
Clock finished;                          // what the host has waited for
u64 last_time;
thread_local int capture_mode = CAPTURE_GLOBAL;

Stream& stream_of(Stream* handle) { return handle ? *handle : streams[0]; }

int invalidate(Stream& stream, int error) { return stream.is_invalidated = true, error; }

// Returns the error, if any, of a call that allocates or waits while some stream is captured.
int unsafe_call() {
  for (Stream& stream : streams) {
    if (!stream.capture || capture_mode == CAPTURE_RELAXED) continue;
    bool is_own = pthread_equal(stream.capturer, pthread_self());
    bool is_global = capture_mode == CAPTURE_GLOBAL && stream.capture_mode == CAPTURE_GLOBAL;
    if (is_own ? stream.capture_mode != CAPTURE_RELAXED : is_global) {
      return invalidate(stream, NOT_IN_CAPTURE);
    }
  }
  return OK;
}

// Gives the next work on a stream that is not captured its place in the order.
int begin_work(Stream& stream) {
  if (!contexts) return INVALID_CONTEXT;
  if (!stream.exists) return INVALID_HANDLE;
  if (stream.capture) return invalidate(stream, NOT_IN_CAPTURE);
  for (Stream& other : streams) {
    bool is_joined = &stream == streams && other.capture && other.is_blocking;
    if (is_joined) return invalidate(other, JOINS_CAPTURE);
  }
  stream.after.join(finished);
  work = {int(&stream - streams), &stream.after, false};
  stream.after.times[work.stream] = ++last_time;
  return OK;
}

int execute(const Node* node) {
  bool ran = run_grid(node->kernel, node->arguments, node->blocks, node->shared_bytes);
  return !ran ? OUT_OF_MEMORY : work.conflicts ? UNORDERED : OK;
}

size_t size_of(const Entry* kernel) { return sizeof(Node) + kernel->argument_count * sizeof(i64); }

int new_launch(Node** node, const Function* function, const unsigned* grid, const unsigned* block,
               unsigned shared_bytes, void** parameters) {
  const Entry* kernel = function->kernel;
  bool is_1d = grid[1] == 1 && grid[2] == 1 && block[1] == 1 && block[2] == 1 && int(*grid) > 0;
  bool fits = *block == kernel->threads && shared_bytes <= function->shared_allowed;
  if (!is_1d || !fits) return INVALID_VALUE;
  if (!(*node = (Node*)calloc(1, size_of(kernel)))) return OUT_OF_MEMORY;
  (*node)->kernel = kernel, (*node)->blocks = *grid, (*node)->shared_bytes = shared_bytes;
  for (int n = 0; n < kernel->argument_count; n++) (*node)->arguments[n] = *(i64*)parameters[n];
  return OK;
}

int append(Graph* graph, Node* node) {
  return graph->last = (graph->last ? graph->last->next : graph->first) = node, OK;
}

// Runs a node or, if the stream is captured, adds it to the capture.
int submit(Node* node, Stream& stream) {
  if (stream.capture && !stream.is_invalidated) return append(stream.capture, node);
  int status = stream.capture ? CAPTURE_INVALIDATED : begin_work(stream);
  if (!status) status = execute(node);
  return free(node), status;
}

// Nodes with no path between them may run at once, so only a chain is accepted.
int add_node(Graph* graph, Node* const* after, size_t count, Node* node) {
  bool is_chain = graph->last ? count == 1 && *after == graph->last : !count;
  return is_chain ? append(graph, node) : (free(node), UNORDERED);
}

int wait_for(const Event* event) {
  Lock lock;
  if (event->capture_id) return CAPTURED_EVENT;
  if (int status = unsafe_call()) return status;
  return finished.join(event->after), OK;
}

// Only a model that cannot be captured copies memory, so a copy is never a node.
int copy(u64 target, bool to_device, u64 source, bool from_device, size_t bytes, Stream* stream) {
  Lock lock;
  if (int status = begin_work(stream_of(stream))) return status;
  return transfer(target, to_device, source, from_device, bytes);
}

}  // namespace

API cuStreamCreate(Stream** made, unsigned flags) {
  Lock lock;
  for (Stream& stream : streams) {
    if (!stream.exists) return stream.exists = true, stream.is_blocking = !flags, *made = &stream, OK;
  }
  return OUT_OF_MEMORY;
}
API cuStreamSynchronize(Stream* handle) {
  Lock lock;
  if (int status = unsafe_call()) return status;
  if (int status = begin_work(stream_of(handle))) return status;
  return finished.join(stream_of(handle).after), OK;
}

API cuEventCreate(Event** event, unsigned) {
  return (*event = (Event*)calloc(1, sizeof(Event))) ? OK : OUT_OF_MEMORY;
}
API cuEventDestroy_v2(Event* event) { return free(event), OK; }
API cuEventQuery(Event* event) { return wait_for(event); }
API cuEventSynchronize(Event* event) { return wait_for(event); }
API cuEventRecord(Event* event, Stream* handle) {
  Lock lock;
  Stream& stream = stream_of(handle);
  if (int status = stream.capture ? OK : begin_work(stream)) return status;
  return *event = {true, stream.capture ? stream.capture_id : 0, stream.after}, OK;
}
API cuStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  Lock lock;
  Stream& stream = stream_of(handle);
  if (!event->is_recorded) return OK;
  if (stream.capture) {
    return event->capture_id == stream.capture_id ? OK : invalidate(stream, LEAVES_CAPTURE);
  }
  return event->capture_id ? CAPTURED_EVENT : (stream.after.join(event->after), OK);
}

API cuMemcpyHtoDAsync_v2(u64 target, u64 source, size_t bytes, Stream* stream) {
  return copy(target, true, source, false, bytes, stream);
}
API cuMemcpyDtoHAsync_v2(u64 target, u64 source, size_t bytes, Stream* stream) {
  return copy(target, false, source, true, bytes, stream);
}
API cuMemcpyDtoDAsync_v2(u64 target, u64 source, size_t bytes, Stream* stream) {
  return copy(target, true, source, true, bytes, stream);
}
API cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Stream* stream, void** parameters, void**) {
  unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {block_x, block_y, block_z};
  Node* node;
  if (int status = new_launch(&node, function, grid, block, shared_bytes, parameters)) return status;
  Lock lock;
  return submit(node, stream_of(stream));
}

API cuGraphCreate(Graph** graph, unsigned) {
  return (*graph = (Graph*)calloc(1, sizeof(Graph))) ? OK : OUT_OF_MEMORY;
}
API cuGraphDestroy(Graph* graph) {
  while (Node* node = graph->first) graph->first = node->next, free(node);
  return free(graph), OK;
}
API cuGraphExecDestroy(Graph* ready) { return cuGraphDestroy(ready); }
API cuGraphAddKernelNode_v2(Node** node, Graph* graph, Node* const* after, size_t count,
                            const CudaKernelNode* launch) {
  int status = new_launch(node, (Function*)launch->function, &launch->grid.x, &launch->block.x,
                          launch->shared_bytes, launch->parameters);
  return status ? status : add_node(graph, after, count, *node);
}
API cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, u64) {
  if (int status = cuGraphCreate(ready, 0)) return status;
  for (Node* node = graph->first; node; node = node->next) {
    Node* copy = (Node*)malloc(size_of(node->kernel));
    if (!copy) return cuGraphDestroy(*ready), OUT_OF_MEMORY;
    memcpy(copy, node, size_of(node->kernel));
    copy->next = nullptr, append(*ready, copy);
  }
  return OK;
}
API cuGraphLaunch(Graph* ready, Stream* stream) {
  Lock lock;
  int status = begin_work(stream_of(stream));
  for (Node* node = ready->first; node && !status; node = node->next) status = execute(node);
  return status;
}

API cuThreadExchangeStreamCaptureMode(int* mode) {
  int before = capture_mode;
  return capture_mode = *mode, *mode = before, OK;
}
API cuStreamGetCaptureInfo_v3(Stream* handle, int* status, u64* id, void*, void*, void*, void*) {
  Lock lock;
  Stream& stream = stream_of(handle);
  return *status = stream.capture ? 1 + stream.is_invalidated : 0, *id = stream.capture_id, OK;
}
API cuStreamBeginCapture_v2(Stream* stream, int mode) {
  Lock lock;
  if (!stream || stream->capture) return NOT_IN_CAPTURE;
  stream->capture_id = ++last_time, stream->capture_mode = mode;
  stream->capturer = pthread_self(), stream->is_invalidated = false;
  return cuGraphCreate(&stream->capture, 0);
}
API cuStreamEndCapture(Stream* stream, Graph** graph) {
  Lock lock;
  if (!stream || !stream->capture) return INVALID_VALUE;
  *graph = stream->capture, stream->capture = nullptr;
  if (!stream->is_invalidated) return OK;
  return cuGraphDestroy(*graph), *graph = nullptr, CAPTURE_INVALIDATED;
}
