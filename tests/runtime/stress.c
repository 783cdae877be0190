/* Calls kernels.c from several threads, with failures mixed in, and checks each result. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

void* tessera_frame_open(int64_t arena_bytes);
void tessera_frame_close(void* frame);
int32_t tessera_frame_run(void* frame);
int32_t tessera_pool_open(int32_t threads);
void tessera_pool_close(void);

enum { LONGEST = 300, CALLS = 1000 };

static void* call_often(void* first_seed) {
  /* Three plain calls, a nested one, and the three kinds that fail. */
  static const int64_t modes[] = {0, 0, 0, 7, 1, 2, 3};
  unsigned seed = (unsigned)(uintptr_t)first_seed;
  float weight = 3, x[LONGEST], y[LONGEST];
  int64_t mode, n, dims[2];
  void *inputs[] = {x, &mode}, *outputs[] = {y, NULL};
  void** frame = tessera_frame_open(8);
  frame[0] = inputs, frame[1] = outputs, frame[2] = &n, frame[3] = dims, frame[4] = &weight;
  for (int i = 0; i < LONGEST; i++) x[i] = i;
  for (int call = 0; call < CALLS; call++) {
    int kind = rand_r(&seed) % 7;
    mode = modes[kind];
    n = rand_r(&seed) % (call % 2 ? LONGEST : 6);
    int failed = tessera_frame_run(frame) != 0;
    if (failed != (kind >= 4)) exit(1);
    for (int i = 0; i < n && !failed; i++) {
      if (y[i] != 3 * i) exit(2);
    }
    if (call % 200 == 0) usleep(3000); /* long enough for the workers to sleep */
  }
  tessera_frame_close(frame);
  return NULL;
}

int main(void) {
  pthread_t other;
  if (tessera_pool_open(5) || pthread_create(&other, NULL, call_often, (void*)1)) return 3;
  call_often((void*)2);
  pthread_join(other, NULL);
  call_often((void*)3);
  tessera_pool_close();
  return 0;
}
