/* Passes a collective, with the addresses of its buffers, to the hook that Python has set. */
#include "runtime.h"

#include <stdlib.h>

enum { SOURCE, TARGET, SOURCE_BYTES, TARGET_BYTES }; /* the first items of `numbers` */

typedef int32_t (*Hook)(const char* description, int64_t* numbers, int64_t count);

static Hook hook;

EXPORT void tessera_set_collective(Hook given) { hook = given; }

/* Records a failure, unless the device has already recorded a more specific one. */
static int32_t failed(const char* message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

/* The hook cannot read the emulator's device addresses, so both buffers are staged on the host. */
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
  if (this_device && device_wait(this_device)) return -1;
  int32_t status = (emulated ? through_host : hook)(description, numbers, count);
  return status ? failed("the collective failed") : 0;
}
