// The helpers that generated kernels use on every platform. This follows the platform's header.

template <class To, class From>
DEVICE To bits_as(From from) {
  To to;
  COPY_BYTES(&to, &from, sizeof to);
  return to;
}

#define INFINITE bits_as<float>(0x7f800000u)
#define NOT_A_NUMBER bits_as<float>(0x7fc00000u)

struct f16 {
  u16 bits;
  f16() = default;
  DEVICE explicit f16(float x) : bits(float_to_half(x)) {}
  DEVICE operator float() const { return half_to_float(bits); }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  DEVICE explicit bf16(float x) {
    u32 wide = bits_as<u32>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  DEVICE operator float() const { return bits_as<float>(u32(bits) << 16); }
};

template <class T>
DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T>
DEVICE T most(T a, T b) { return a > b ? a : b; }
template <class T>
DEVICE T floor_modulo(T a, T b) {
  T rest = a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T>
DEVICE T floor_divide(T a, T b) { return (a - floor_modulo(a, b)) / b; }

template <class T>
DEVICE T shuffle(T value, int lane) {
  u32 words[2] = {};
  COPY_BYTES(words, &value, sizeof value);
  words[0] = shuffle_word(words[0], lane);
  if (sizeof value > 4) words[1] = shuffle_word(words[1], lane);
  COPY_BYTES(&value, words, sizeof value);
  return value;
}

// Records a failure, unless the call already has one.
DEVICE void report(Status* status, int site, int cause, i64 value, i64 size) {
  if (!set_if_zero(&status->site, site + 1)) return;
  status->cause = cause, status->value = value, status->size = size;
}

// An array in global or shared memory.
template <class T>
struct View {
  T* data;
  i64 size;
  Status* status;
  int site;

  template <class Index>
  DEVICE T* at(Index index, int count = 1) const {
#ifdef CHECK_BOUNDS
    if (index < 0 || index > size - count) {
      report(status, site, FAILED_BOUNDS, index < 0 ? i64(index) : i64(index) + count - 1, size);
      return (T*)status->spare;
    }
#endif
    return data + index;
  }
  template <class Index>
  DEVICE T operator[](Index index) const { return read(at(index)); }
  template <int N, class Index>
  DEVICE Run<T, N> get(Index index) const { return read((Run<T, N>*)at(index, N)); }
  template <class Index, class... Values>
  DEVICE void set(Index index, Values... values) const {
    const int N = sizeof...(values);
    write((Run<T, N>*)at(index, N), Run<T, N>{{T(values)...}});
  }
};

// The context of one launch: where failures are recorded, and which call site this is.
struct Call {
  Status* record;
  int site;

  DEVICE Status* status() const { return (Status*)resolve(record, sizeof(Status)); }
  template <class T>
  DEVICE View<T> tensor(T* address, i64 size) const {
    T* data = (T*)resolve(address, size * sizeof(T));
#ifdef CHECK_BOUNDS
    if (!data) size = 0;
#endif
    return {data, size, status(), site};
  }
  template <class T>
  DEVICE View<T> shared(int offset, int size) const {
    return {(T*)(shared_memory() + offset), size, status(), site};
  }
  DEVICE void fail_check(i64 value) const { report(status(), site, FAILED_CHECK, value, 0); }
  // These two record a fault in a user's kernel, and return an index or a divisor to go on with.
  DEVICE i64 bound(i64 first, i64 last, i64 size) const {
    report(status(), site, FAILED_BOUNDS, first < 0 ? first : last, size);
    return 0;
  }
  DEVICE i64 zero_divisor() const {
    fail_check(0);
    return 1;
  }
  // Returns whether no other kernel has failed. All threads of a launch agree on that.
  DEVICE bool is_sound() const {
    int failed = status()->site;
    return !failed || failed == site + 1;
  }
};

// The operands of matrix instructions are arrays of 32-bit words.

template <class T>
DEVICE void load_words(u32* words, const T* source) {
  Run<u32, 2> run = read((const Run<u32, 2>*)source);
  words[0] = run.lanes[0], words[1] = run.lanes[1];
}

template <class T>
DEVICE void gather_word(u32* word, const T* source, i64 stride) {
  Run<T, 4 / sizeof(T)> run;
  UNROLL
  for (int n = 0; n < 4 / sizeof(T); n++) run.lanes[n] = read(source + n * int(stride));
  *word = bits_as<u32>(run);
}

#ifndef __CUDA_ARCH__
// Rounds to the nearest, as NVIDIA's `cvt.rna.tf32` does. A matrix instruction would truncate.
template <int Count>
DEVICE void round_to_tf32(u32* words) {
  UNROLL
  for (int n = 0; n < Count; n++) {
    bool is_nan = (words[n] & 0x7fffffff) > 0x7f800000;
    words[n] = is_nan ? 0x7fffe000 : (words[n] + 0x1000) & ~0x1fffu;
  }
}
#endif
