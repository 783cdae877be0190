/* Runs a compiled model of static sizes, for a CPU on which Python is not at hand.
 *
 *   run_artifact LIBRARY ARENA_BYTES INPUT_COUNT WEIGHTS INPUT... OUTPUT...
 *
 * Every file holds raw bytes. The outputs must exist at their full size, and are overwritten. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The start of `Arguments` in runtime/native/call.c. */
typedef struct {
  void **inputs, **outputs;
  int64_t *sizes, *dims;
  void* weights;
} Arguments;

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  int32_t (*open_pool)(int32_t) = dlsym(library, "tessera_pool_open");
  Arguments* (*open_frame)(int64_t) = dlsym(library, "tessera_frame_open");
  int32_t (*run)(Arguments*) = dlsym(library, "tessera_frame_run");

  void* files[count];
  for (int n = 4; n < count; n++) {
    int file = open(words[n], O_RDWR);
    files[n] = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  int64_t dims[1024];
  if (open_pool(2)) return 1;
  Arguments* frame = open_frame(atoll(words[2]));
  *frame = (Arguments){files + 5, files + 5 + atoi(words[3]), NULL, dims, files[4]};
  return run(frame) != 0;
}
