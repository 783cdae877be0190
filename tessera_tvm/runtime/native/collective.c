/* Hands a collective, with the addresses of its buffers, to whoever loaded the library. */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>

enum { SOURCE, TARGET, SOURCE_BYTES, TARGET_BYTES }; /* how `numbers` starts */

typedef int32_t (*Hook)(const char* description, int64_t* numbers, int64_t count);

static Hook hook;

EXPORT void tessera_set_collective(Hook given) { hook = given; }

static int32_t failed(const char* message) {
  Failure* failure = this_thread->failure;
  failure->cause = FAILED_ASSERTION;
  snprintf(failure->message, sizeof failure->message, "%s", message);
  return -1;
}

/* The emulator's addresses are not the host's, so that the host cannot use one by mistake. */
static int32_t through_host(const char* description, int64_t* numbers, int64_t count) {
  Device* device = this_device;
  int64_t target = numbers[TARGET], bytes = numbers[TARGET_BYTES];
  void* given = tessera_device_read(numbers[SOURCE], numbers[SOURCE_BYTES]);
  void* result = given ? malloc((size_t)bytes + 1) : NULL;
  if (!result) return -1;
  numbers[SOURCE] = (int64_t)given, numbers[TARGET] = (int64_t)result;
  int32_t status = hook(description, numbers, count);
  if (!status && bytes) status = device->upload(target, result, (size_t)bytes, device->stream);
  status |= device->synchronize(device->stream);
  free(result);
  return status;
}

int32_t tessera_collective(const char* description, int64_t* numbers, int64_t count,
                           int64_t emulated) {
  if (!hook) return failed("collectives need torch.distributed, so call the model from Python");
  if (this_device && device_settle(this_device)) return -1;
  int32_t status = (emulated ? through_host : hook)(description, numbers, count);
  return status ? failed("the collective failed") : 0;
}
