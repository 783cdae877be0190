/* The native runtime, which is linked into every compiled model.
 *
 * Each loaded model has its own copy of its library, so a global here belongs to one model. */
#ifndef TESSERA_RUNTIME_H
#define TESSERA_RUNTIME_H

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

static inline int64_t clock_ns(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

/* heap.c: memory that one thread reuses from call to call. */

typedef struct {
  struct Block* chunks;
  size_t capacity; /* the total size of the chunks; if there are none, the size for the next one */
} Heap;

void* map_pages(size_t bytes);
void unmap_pages(void* pages, size_t bytes);
void* heap_alloc(Heap* heap, int64_t bytes);
void heap_free(void* data);
void heap_reset(Heap* heap);
void heap_release(Heap* heap);

/* call.c: the state of a call. */

enum {
  FAILED_CHECK, /* a guard failed, or nothing has failed yet */
  FAILED_ALLOCATION,
  FAILED_ASSERTION,
  FAILED_BOUNDS,
  FAILED_DEADLINE,
  FAILED_INTERRUPT,
  FAILED_DRIVER /* codegen/gpu/headers/types.h continues this list */
};

/* The record of why a call failed. library.py and tessera_internal.h mirror this layout. */
typedef struct {
  int32_t site;
  _Atomic int32_t cause;
  _Atomic int64_t value; /* the value that failed a guard, a bad index or the driver's error */
  int64_t bytes;         /* the size of a failed allocation, or of the buffer that was overrun */
  char message[512];     /* the text of a failed assertion */
} Failure;

/* A thread that runs generated code: a caller or a worker. */
typedef struct {
  Heap heap;
  int64_t expected_tasks;
  Failure* failure; /* the record of the call that the thread is working for */
} Thread;

extern _Thread_local Thread* this_thread;

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

/* device.c: kernels on a GPU. gpu/device_model.py and gpu/frame.py mirror these layouts. */

typedef struct {
  void* function;
  uint32_t threads, shared_bytes;
} Kernel;

typedef struct {
  /* The driver's own functions. Each returns 0 or the number of an error. */
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** parameters, void** extra);
  int (*allocate)(int64_t* address, size_t bytes);
  int (*release)(int64_t address);
  int (*copy)(int64_t target, int64_t source, size_t bytes, void* stream);
  int (*upload)(int64_t target, const void* source, size_t bytes, void* stream);
  int (*download)(void* target, int64_t source, size_t bytes, void* stream);
  int (*synchronize)(void* stream);
  void* stream;
  const Kernel* kernels;
  int64_t status; /* where kernels record the first failure */
  uint8_t* arena;
  struct Span* spans; /* the device heap */
  void* read_back;
  int64_t capacity;
  int64_t max_threads; /* in one launch */
} Device;

extern _Thread_local Device* this_device;

void* tessera_device_read(int64_t source, int64_t bytes);
void device_reset(Device* device);
int32_t device_wait(Device* device);

/* pool.c: parallel loops. */

/* These are TVM's TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
  void* sync_handle;
  int32_t num_task;
} TaskGroup;
typedef int (*Task)(int index, TaskGroup* group, void* closure);

int pool_launch(Task task, void* closure, int num_task);
void pool_wake(void);

#endif
