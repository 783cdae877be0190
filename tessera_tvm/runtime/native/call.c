/* One call of the model: the exported functions that make it, and the functions that generated code
 * calls during it. */
#include "runtime.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The compiler generates these two. */
int32_t tessera_main(void** inputs, void** outputs, int64_t* sizes, int64_t* dims,
                     uint8_t* weights, uint8_t* arena);
int32_t tessera_output_dims(int64_t* sizes, int64_t* dims);

/* The caller fills this in and reads it back. library.py and tessera_internal.h mirror it. */
typedef struct {
  void** inputs;
  void** outputs;
  int64_t* sizes;
  int64_t* dims;
  uint8_t* weights;
  int64_t* site_ns; /* time at each site, and at [-1 - site] its visits; NULL if not profiling */
  volatile int32_t* site_copy; /* where another process can see the site, or NULL */
  int64_t timeout_ns;          /* 0 for none */
  /* Python's functions to take the GIL, ask whether Ctrl-C was pressed and release it, or NULL. */
  int (*lock)(void);
  int (*interrupted)(void);
  void (*unlock)(int);
  Device* device; /* NULL on a CPU */
  Failure failure;
} Arguments;

/* Everything that one calling thread keeps between calls. */
typedef struct {
  Arguments arguments;
  Thread thread;
  uint8_t* arena;
  size_t arena_bytes;
  int64_t entered_ns, started_ns, polled_ns;
} Frame;

#define POLL_NS 100000000 /* the time between checks for Ctrl-C */

_Thread_local Thread* this_thread;
static _Thread_local Frame* this_frame;

EXPORT Frame* tessera_frame_open(int64_t arena_bytes) {
  Frame* frame = calloc(1, sizeof(Frame));
  if (!frame) return NULL;
  frame->thread.failure = &frame->arguments.failure;
  frame->arena_bytes = (size_t)arena_bytes;
  frame->arena = map_pages(frame->arena_bytes);
  if (frame->arena) return frame;
  free(frame);
  return NULL;
}

EXPORT void tessera_frame_close(Frame* frame) {
  heap_release(&frame->thread.heap);
  unmap_pages(frame->arena, frame->arena_bytes);
  free(frame);
}

static Arguments* begin(Frame* frame) {
  this_frame = frame;
  this_thread = &frame->thread;
  heap_reset(&frame->thread.heap); /* until now it held the last call's data-dependent outputs */
  if ((this_device = frame->arguments.device)) device_reset(this_device);
  Failure* failure = &frame->arguments.failure;
  failure->site = -1;
  atomic_init(&failure->cause, FAILED_CHECK);
  atomic_init(&failure->value, 0);
  return &frame->arguments;
}

/* Adds the time since the last site began to that site's total. */
static void charge_site(Frame* frame) {
  if (this_device) this_device->synchronize(this_device->stream);
  int64_t now = now_ns();
  int32_t site = frame->arguments.failure.site;
  if (site >= 0) {
    frame->arguments.site_ns[site] += now - frame->entered_ns;
    frame->arguments.site_ns[-1 - site] += 1;
  }
  frame->entered_ns = now;
}

EXPORT int32_t tessera_frame_measure(Frame* frame) {
  Arguments* arguments = begin(frame);
  return tessera_output_dims(arguments->sizes, arguments->dims);
}

EXPORT int32_t tessera_frame_run(Frame* frame) {
  pool_wake(); /* so that workers are up by the first parallel loop */
  Arguments* arguments = begin(frame);
  frame->started_ns = frame->polled_ns = now_ns();
  uint8_t* arena = this_device ? this_device->arena : frame->arena;
  int32_t status = tessera_main(arguments->inputs, arguments->outputs, arguments->sizes,
                                arguments->dims, arguments->weights, arena);
  if (arguments->site_ns) charge_site(frame);
  /* TVM ignores the status of a parallel loop in some places, so check the failure record too. */
  return status || arguments->failure.cause != FAILED_CHECK;
}

/* Waits for the GPU, and returns whether a kernel or the driver has failed. */
EXPORT int32_t tessera_frame_settle(Frame* frame) {
  this_thread = &frame->thread;
  return device_wait(frame->arguments.device);
}

/* Returns why the call must stop now, or FAILED_CHECK if it may go on. */
static int32_t reason_to_stop(Frame* frame) {
  Arguments* arguments = &frame->arguments;
  if (arguments->timeout_ns && now_ns() - frame->started_ns > arguments->timeout_ns) {
    return FAILED_DEADLINE;
  }
  if (!arguments->interrupted) return FAILED_CHECK;
  int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE); /* the exact time costs more than a tiny kernel */
  if (now - frame->polled_ns < POLL_NS) return FAILED_CHECK;
  frame->polled_ns = now;
  int state = arguments->lock();
  int interrupted = arguments->interrupted();
  arguments->unlock(state);
  return interrupted ? FAILED_INTERRUPT : FAILED_CHECK;
}

/* Generated code calls the functions below. docs/artifact.md describes them. */

int32_t tessera_enter(int32_t site) {
  Frame* frame = this_frame;
  if (frame->arguments.failure.cause != FAILED_CHECK) return -1;
  int32_t reason = reason_to_stop(frame);
  if (reason != FAILED_CHECK) {
    if (frame->arguments.failure.site < 0) frame->arguments.failure.site = site;
    frame->arguments.failure.cause = reason;
    return -1;
  }
  if (frame->arguments.site_ns) charge_site(frame);
  if (frame->arguments.site_copy) *frame->arguments.site_copy = site;
  frame->arguments.failure.site = site;
  return 0;
}

void tessera_note(int64_t value) { this_thread->failure->value = value; }

void tessera_expect_tasks(int64_t tasks) { this_thread->expected_tasks = tasks > 0 ? tasks : 1; }

/* Several threads may fail at once. Only the first describes its failure. */
static bool is_first_failure(Failure* failure, int32_t cause) {
  int32_t unset = FAILED_CHECK;
  return atomic_compare_exchange_strong(&failure->cause, &unset, cause);
}

/* Checks an access from `first` to `last`, and returns the index at which to make it. After a
 * failure, that index keeps the access at the start of the buffer. */
int64_t tessera_bound(int64_t first, int64_t last, int64_t size) {
  bool first_fits = first >= 0 && first < size;
  if (first_fits && last >= 0 && last < size) return first;
  Failure* failure = this_thread->failure;
  if (is_first_failure(failure, FAILED_BOUNDS)) {
    failure->value = first_fits ? last : first;
    failure->bytes = size;
  }
  return last < first ? (int64_t)((uint64_t)first - (uint64_t)last) : 0;
}

void* tessera_alloc(int64_t bytes) {
  Thread* thread = this_thread;
  void* data = heap_alloc(&thread->heap, bytes);
  if (!data && is_first_failure(thread->failure, FAILED_ALLOCATION)) thread->failure->bytes = bytes;
  return data;
}

void tessera_free(void* data) { heap_free(data); }

void tessera_copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) memmove(target, source, (size_t)bytes);
}

/* The part of TVM's runtime interface that its generated code uses. */

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  (void)kind;
  Failure* failure = this_thread->failure;
  if (!is_first_failure(failure, FAILED_ASSERTION)) return;
  failure->message[0] = '\0';
  for (int32_t index = 0; index < count; index++) {
    size_t used = strlen(failure->message);
    if (!parts[index]) continue;
    snprintf(failure->message + used, sizeof failure->message - used, "%s", parts[index]);
  }
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

/* Records a division by zero in a user's kernel, and returns a divisor to go on with. */
int64_t tessera_zero_divisor(void) {
  TVMFFIErrorSetRaisedFromCStr("", "an integer was divided by zero");
  return 1;
}

static void* alloc_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  (void)device_type, (void)device, (void)code, (void)bits;
  return tessera_alloc((int64_t)bytes);
}

static int free_workspace(int device_type, int device, void* data) {
  (void)device_type, (void)device;
  heap_free(data);
  return 0;
}

/* TVM's objects define these as weak null pointers. The linker prefers these definitions. */
int (*__TVMBackendParallelLaunch)(Task, void*, int) = pool_launch;
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = alloc_workspace;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = free_workspace;
void (*__TVMFFIErrorSetRaisedFromCStr)(const char*, const char*) = TVMFFIErrorSetRaisedFromCStr;
void (*__TVMFFIErrorSetRaisedFromCStrParts)(const char*, const char**, int32_t) =
    TVMFFIErrorSetRaisedFromCStrParts;
