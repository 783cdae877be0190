// The types that every GPU source file starts with, before the header of its platform.
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

// The causes of a failure. Their numbers continue those of runtime/native/runtime.h.
enum {
  FAILED_CHECK = 0,
  FAILED_BOUNDS = 3,
  FAILED_ALIGNMENT = 7,
  FAILED_RACE,
  FAILED_BARRIER
};

// The first failure of a call, in device memory. The native runtime mirrors this layout.
struct Status {
  int site;  // the failed site plus one, or 0 while nothing has failed
  int cause;
  i64 value, size;
  alignas(16) char spare[32];  // an out-of-bounds access is redirected here
};

// A vector of adjacent elements that one instruction reads or writes.
template <class T, int N>
struct alignas(sizeof(T) * N) Run {
  T lanes[N];
};
