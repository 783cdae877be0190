// Implements, on the emulator, the part of CUDA's driver interface that the runtime uses.
//
// An emulated model thus runs the same runtime code as a real one. Work is done as it is submitted.
// A device address is a host address with a high bit set, so the host cannot read it by mistake.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define API extern "C" __attribute__((visibility("default"))) int

namespace {

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_FOUND = 500, CAPTURING = 900 };
const u64 ON_DEVICE = 1ull << 55;

struct Allocation {
  Allocation* next;
  char* start;
  size_t size;
};

struct Launch {
  Launch* next;
  const Entry* kernel;
  int blocks, shared_bytes;
  i64 arguments[];
};

struct Stream {
  Launch *captured, **end;  // `end` is set while it captures
};

struct Function {
  Function* next;
  const Entry* kernel;
  int shared_allowed;
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
struct Lock {
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

Allocation* allocations;
Function* functions;
thread_local int contexts;  // the depth of the thread's context stack

// Returns the host address of a range of device memory, or null if it is not allocated.
char* on_host(u64 address, size_t bytes) {
  char* start = (char*)(address ^ ON_DEVICE);
  for (Allocation* block = allocations; block; block = block->next) {
    size_t offset = u64(start) - u64(block->start);
    if (offset <= block->size && bytes <= block->size - offset) return start;
  }
  return nullptr;
}

int execute(const Launch* launch) {
  Lock lock;
  bool ran = run_grid(launch->kernel, launch->arguments, launch->blocks, launch->shared_bytes);
  return ran ? OK : OUT_OF_MEMORY;
}

int copy(u64 target, bool to_device, u64 source, bool from_device, size_t bytes, Stream* stream) {
  if (!contexts) return INVALID_CONTEXT;
  if (stream && stream->end) return CAPTURING;
  Lock lock;
  void* to = to_device ? on_host(target, bytes) : (void*)target;
  void* from = from_device ? on_host(source, bytes) : (void*)source;
  if (!to || !from) return INVALID_VALUE;
  memcpy(to, from, bytes);
  return OK;
}

size_t host_memory(int kind) { return size_t(sysconf(kind)) * sysconf(_SC_PAGESIZE); }

// A fork waits for the running launch, so that the child does not inherit a locked mutex.
__attribute__((constructor)) void handle_forks() {
  auto unlock = [] { pthread_mutex_unlock(&mutex); };
  pthread_atfork([] { pthread_mutex_lock(&mutex); }, unlock, unlock);
}

__attribute__((destructor)) void release_functions() {
  while (Function* function = functions) functions = function->next, free(function);
}

}  // namespace

void* resolve(void* address, i64 bytes) { return on_host(u64(address), bytes); }

API cuInit(unsigned) { return OK; }
API cuGetErrorString(int code, const char** text) {
  *text = code == OUT_OF_MEMORY ? "out of memory" : "the emulator refused a request";
  return OK;
}
API cuDeviceGet(int* device, int ordinal) { return (*device = ordinal) ? 101 : OK; }
API cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, OK; }
API cuCtxPushCurrent_v2(void*) { return contexts++, OK; }
API cuCtxPopCurrent_v2(void**) { return contexts ? (contexts--, OK) : INVALID_CONTEXT; }

// The kernels are linked into the same library as this driver.
API cuModuleLoadData(void** module, const void*) {
  Dl_info own;
  if (!dladdr((void*)cuInit, &own)) return NOT_FOUND;
  *module = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return *module ? OK : NOT_FOUND;
}
API cuModuleUnload(void* module) { return dlclose(module) ? INVALID_VALUE : OK; }

API cuModuleGetFunction(Function** function, void* module, const char* name) {
  char symbol[1024];
  snprintf(symbol, sizeof symbol, "%s_entry", name);
  const Entry* kernel = (const Entry*)dlsym(module, symbol);
  if (!kernel) return NOT_FOUND;
  if (kernel->threads > MAX_THREADS || kernel->shared_limit > SHARED_BYTES) return INVALID_VALUE;
  if (!(*function = (Function*)malloc(sizeof(Function)))) return OUT_OF_MEMORY;
  Lock lock;
  **function = {functions, kernel, 48 << 10};
  functions = *function;
  return OK;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != 8 || value > function->kernel->shared_limit) return INVALID_VALUE;
  return function->shared_allowed = value, OK;
}

API cuMemGetInfo_v2(size_t* available, size_t* total) {
  return *available = host_memory(_SC_AVPHYS_PAGES), *total = host_memory(_SC_PHYS_PAGES), OK;
}

API cuMemAlloc_v2(u64* address, size_t bytes) {
  if (!contexts) return INVALID_CONTEXT;
  if (!bytes) return INVALID_VALUE;
  void* start;
  if (bytes > host_memory(_SC_PHYS_PAGES) / 2) return OUT_OF_MEMORY;
  if (posix_memalign(&start, 256, bytes)) return OUT_OF_MEMORY;
  Allocation* block = (Allocation*)malloc(sizeof(Allocation));
  if (!block) return free(start), OUT_OF_MEMORY;
  memset(start, 0xff, bytes);  // so that reading unwritten memory gives NaN
  Lock lock;
  *block = {allocations, (char*)start, bytes};
  allocations = block;
  return *address = u64(start) ^ ON_DEVICE, OK;
}

API cuMemFree_v2(u64 address) {
  Lock lock;
  for (Allocation** link = &allocations; *link; link = &(*link)->next) {
    Allocation* block = *link;
    if (u64(block->start) != (address ^ ON_DEVICE)) continue;
    *link = block->next;
    return free(block->start), free(block), OK;
  }
  return INVALID_VALUE;
}

#define COPY(name, to_device, from_device)                        \
  API name(u64 to, u64 from, size_t bytes, Stream* stream) {      \
    return copy(to, to_device, from, from_device, bytes, stream); \
  }
COPY(cuMemcpyHtoDAsync_v2, true, false)
COPY(cuMemcpyDtoHAsync_v2, false, true)
COPY(cuMemcpyDtoDAsync_v2, true, true)

API cuStreamCreate(Stream** stream, unsigned) {
  return (*stream = (Stream*)calloc(1, sizeof(Stream))) ? OK : OUT_OF_MEMORY;
}
API cuStreamDestroy_v2(Stream* stream) { return free(stream), OK; }
API cuStreamSynchronize(Stream* stream) { return stream && stream->end ? CAPTURING : OK; }
API cuStreamWaitEvent(Stream*, void*, unsigned) { return OK; }
API cuEventCreate(void** event, unsigned) { return *event = &mutex, OK; }
API cuEventRecord(void*, Stream*) { return OK; }
API cuEventQuery(void*) { return OK; }
API cuEventSynchronize(void*) { return OK; }
API cuEventDestroy_v2(void*) { return OK; }

API cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Stream* stream, void** parameters, void**) {
  if (!contexts) return INVALID_CONTEXT;
  const Entry* kernel = function->kernel;
  bool is_1d = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && int(blocks) > 0;
  bool fits = threads == kernel->threads && shared_bytes <= function->shared_allowed;
  if (!is_1d || !fits) return INVALID_VALUE;
  Launch* launch = (Launch*)malloc(sizeof(Launch) + kernel->argument_count * sizeof(i64));
  if (!launch) return OUT_OF_MEMORY;
  launch->next = nullptr, launch->kernel = kernel;
  launch->blocks = blocks, launch->shared_bytes = shared_bytes;
  for (int n = 0; n < kernel->argument_count; n++) launch->arguments[n] = *(i64*)parameters[n];
  if (stream && stream->end) return *stream->end = launch, stream->end = &launch->next, OK;
  int status = execute(launch);
  return free(launch), status;
}

// A graph is a stream's list of launches. Instantiating one takes the list over.
API cuStreamBeginCapture_v2(Stream* stream, int) {
  return stream ? (stream->captured = nullptr, stream->end = &stream->captured, OK) : CAPTURING;
}
API cuStreamEndCapture(Stream* stream, Stream** graph) {
  if (!stream || !stream->end) return INVALID_VALUE;
  stream->end = nullptr;
  if (cuStreamCreate(graph, 0)) return OUT_OF_MEMORY;
  return (*graph)->captured = stream->captured, OK;
}
API cuGraphInstantiateWithFlags(Stream** ready, Stream* graph, u64) {
  if (cuStreamCreate(ready, 0)) return OUT_OF_MEMORY;
  return (*ready)->captured = graph->captured, graph->captured = nullptr, OK;
}
API cuGraphLaunch(Stream* ready, Stream*) {
  if (!contexts) return INVALID_CONTEXT;
  for (Launch* launch = ready->captured; launch; launch = launch->next) {
    if (int status = execute(launch)) return status;
  }
  return OK;
}
API cuGraphDestroy(Stream* graph) {
  while (Launch* launch = graph->captured) graph->captured = launch->next, free(launch);
  return free(graph), OK;
}
API cuGraphExecDestroy(Stream* ready) { return cuGraphDestroy(ready); }
