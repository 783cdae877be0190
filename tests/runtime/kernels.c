/* Stands in for the compiler's output, to drive the native runtime directly.
 *
 * Inputs: x float32[n], mode int64[]. Outputs: x * weight, float32[n]; and its positive
 * elements, float32[?]. */
#include <stdint.h>
#include <string.h>

typedef struct {
  void* sync_handle;
  int32_t num_task;
} Group;
extern int (*__TVMBackendParallelLaunch)(int (*)(int, Group*, void*), void*, int);
extern void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
extern int (*__TVMBackendFreeWorkspace)(int, int, void*);
int32_t tessera_enter(int32_t site);
void* tessera_alloc(int64_t bytes);
void tessera_free(void* data);
void tessera_note(int64_t value);
void tessera_expect_tasks(int64_t tasks);
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

enum { PLAIN, FAIL_CHECK, FAIL_IN_TASK, EXHAUST_IN_TASK, NEGATIVE_SIZE, CHURN, REPEAT, NEST };

typedef struct {
  const float* x;
  float* y;
  float weight;
  int64_t n, mode;
} Closure;

static int launch(Closure* c);

/* This adds to y, so that a task that runs twice gives a wrong result. */
static int scale(int task, Group* group, void* data) {
  Closure* c = data;
  int64_t step = (c->n + group->num_task - 1) / group->num_task;
  int last = task == group->num_task - 1;
  if (last && c->mode == FAIL_IN_TASK) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the last task gave up");
    return -1;
  }
  uint64_t bytes = last && c->mode == EXHAUST_IN_TASK ? 1ull << 50 : 4;
  float* scratch = __TVMBackendAllocWorkspace(1, 0, bytes, 2, 32);
  if (!scratch) return -1;
  for (int64_t i = task * step; i < c->n && i < (task + 1) * step; i++) {
    *scratch = c->x[i] * c->weight;
    if (c->mode != NEST) c->y[i] += *scratch;
    if (c->mode == NEST && launch(&(Closure){c->x + i, c->y + i, c->weight, 1, PLAIN})) return -1;
  }
  return __TVMBackendFreeWorkspace(1, 0, scratch);
}

static int launch(Closure* c) {
  tessera_expect_tasks(c->n + 1);
  return __TVMBackendParallelLaunch(scale, c, 0);
}

/* Allocates and frees blocks of many sizes out of order, and checks that none overlap. */
static int churn(int64_t n) {
  unsigned char* blocks[7] = {0};
  int64_t sizes[7] = {0};
  for (uint32_t i = 0, random = 1; i < 100000; i++) {
    random = random * 1664525 + 1013904223;
    int k = (random >> 8) % 7;
    if (sizes[k] && (blocks[k][0] != k || blocks[k][sizes[k] - 1] != k)) return -1;
    tessera_free(blocks[k]);
    sizes[k] = (random >> 16) % 8 * n;
    blocks[k] = tessera_alloc(sizes[k]);
    if (!blocks[k] || (uintptr_t)blocks[k] % 64) return -1;
    if (sizes[k]) blocks[k][0] = blocks[k][sizes[k] - 1] = k;
  }
  return 0;
}

int32_t tessera_output_dims(int64_t* sizes, int64_t* dims) {
  dims[0] = sizes[0];
  dims[1] = -((int64_t)1 << 62);
  return 0;
}

int32_t tessera_main(void** inputs, void** outputs, int64_t* sizes, int64_t* dims,
                     uint8_t* weights, uint8_t* arena) {
  Closure c = {inputs[0], outputs[0], *(float*)weights, sizes[0], *(int64_t*)inputs[1]};
  if (tessera_enter(0) || (uintptr_t)arena % 64) return -1;
  for (int i = 0; i < (c.mode == REPEAT ? 2000 : 1); i++) {
    if (!i) memset(c.y, 0, c.n * 4);
    if (launch(&c)) return -1;
  }
  if (c.mode == CHURN && churn(c.n)) return -1;
  float* kept = outputs[1] = tessera_alloc(c.mode == NEGATIVE_SIZE ? -8 : c.n * 4);
  if (!kept || tessera_enter(1)) return -1;
  if (c.mode == FAIL_CHECK) {
    tessera_note(-c.n);
    return -1;
  }
  int64_t* count = (int64_t*)arena;
  *count = 0;
  for (int64_t i = 0; i < c.n; i++) {
    if (c.y[i] > 0) kept[(*count)++] = c.y[i];
  }
  dims[1] = *count;
  return 0;
}
