// What comes before a platform's header.
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

// As in the native runtime's header.
enum {
  FAILED_CHECK = 0,
  FAILED_BOUNDS = 3,
  FAILED_ALIGNMENT = 7,
  FAILED_RACE,
  FAILED_BARRIER
};

// The first failure of a call, in device memory. The native runtime mirrors this layout.
struct Status {
  int site;  // plus one; 0 while nothing has failed
  int cause;
  i64 value, size;
  alignas(16) char spare[32];  // where an access that was refused goes
};

// Neighbouring elements that one instruction reads or writes.
template <class T, int N>
struct alignas(sizeof(T) * N) Run {
  T lanes[N];
};
