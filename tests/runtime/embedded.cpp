// Uses the C++ API as a long-lived program does, built without exceptions: embedded CASE MODEL.
#include <dirent.h>
#include <malloc.h>
#include <sched.h>
#include <sys/wait.h>
#include <tessera.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#define CHECK(condition)                                                 \
  if (!(condition)) {                                                    \
    std::cerr << "line " << __LINE__ << ": " << #condition << std::endl; \
    _exit(1);                                                            \
  }

using tessera::Model;
using Tensors = std::vector<tessera::Tensor>;

template <class Work>
void on_four_threads(Work work) {
  std::array<std::thread, 4> threads;
  for (int n = 0; n < 4; n++) threads[n] = std::thread(work, n);
  for (std::thread& thread : threads) thread.join();
}

long resident_bytes() {
  long size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

long entries(const char* path) {
  DIR* folder = opendir(path);
  long count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

long mappings() {
  std::ifstream maps("/proc/self/maps");
  long count = 0;
  for (std::string line; std::getline(maps, line);) count++;
  return count;
}

// The samples' model gives 2 * ids, and the places of those that are not 0.
void call_sample(const Model& model, int64_t n, int turn) {
  std::vector<int64_t> ids(n);
  for (int64_t i = 0; i < n; i++) ids[i] = (i + turn) % 3;
  Tensors out;
  if (turn % 8 == 1) {
    ids[n - 1] = 3 + turn;
    tessera::Status status = model.run({{ids, {n}}}, out);
    CHECK(status.code() == "E_ILLEGAL_ADDRESS" && status.where() == "node lookup");
    CHECK(status.message().find("index " + std::to_string(3 + turn) + " ") == 0);
  } else if (turn % 8 == 3) {
    CHECK(model.run({{ids, {1, n}}}, out).code() == "E_LAUNCH_INVALID_SHAPE");
  } else if (turn % 8 == 5) {
    CHECK(model.run({{std::vector<float>(n), {n}}}, out).code() == "E_LAUNCH_INVALID_DTYPE");
  } else {
    CHECK(model.run({{ids, {n}}}, out).ok() && out[0].shape == tessera::Shape{n});
    const float* y = out[0].data<float>();
    const int64_t* places = out[1].data<int64_t>();
    int64_t found = 0;
    for (int64_t i = 0; i < n; i++) {
      CHECK(y[i] == 2 * ids[i] && (!ids[i] || places[found++] == i));
    }
    CHECK(out[1].shape == (tessera::Shape{1, found}));
  }
}

void calls(const char* path) {
  Model model;
  CHECK(model.load(path, {2}).ok());
  auto make = [&](int count) {
    on_four_threads([&](int) {
      for (int turn = 0; turn < count / 4; turn++) {
        call_sample(model, turn % 1000 ? 1 + turn % 37 : 20000, turn);
      }
    });
  };
  make(10000);
  long before = resident_bytes();
  make(100000);
  CHECK(resident_bytes() - before < 3 << 20);  // 32 bytes a call
}

void loads(const char* path) {
  long threads = entries("/proc/self/task");
  auto cycle = [&](int count) {
    for (int n = 0; n < count; n++) {
      Model model;
      CHECK(model.load(path, {3}).ok());
      call_sample(model, 20000, 0);
      CHECK(entries("/proc/self/task") >= threads + 2);
    }
    // Linux lists a thread for a moment after it is joined.
    for (int n = 0; n < 5000 && entries("/proc/self/task") > threads; n++) usleep(1000);
    CHECK(entries("/proc/self/task") == threads);
  };
  cycle(10);
  long maps = mappings(), files = entries("/proc/self/fd"), resident = resident_bytes();
  size_t heap = mallinfo2().uordblks;
  cycle(200);
  CHECK(mappings() <= maps && entries("/proc/self/fd") == files);
  CHECK(resident_bytes() - resident < 1 << 20 && mallinfo2().uordblks < heap + 200 * 8);
}

// The model adds 1 to its ids, gives twice all that it has seen, and adds them to a dict's total.
void growing(const char* path) {
  Model model;
  CHECK(model.load(path).ok() && model.inputs().size() == 2 && model.outputs().size() == 2);
  for (int64_t call = 1; call < 4; call++) {
    int64_t ids[2] = {call, call}, total = 10;
    Tensors out;
    CHECK(model.run({{"int64", {2}, ids, sizeof ids}, {"int64", {}, &total, 8}}, out).ok());
    CHECK(out[0].shape == tessera::Shape{1 + 2 * call} && ids[0] == call + 1);
    CHECK(static_cast<int64_t*>(out[0].memory.get())[2 * call] == 2 * ids[1]);
    CHECK(*static_cast<int64_t*>(out[1].memory.get()) == 10 + 2 * ids[1]);
  }
}

// The model adds x to three bfloat16 totals, gives those, and negates x.
void state(const char* path) {
  constexpr uint16_t one = 0x3F80, minus_one = 0xBF80;
  Model model;
  CHECK(model.load(path).ok() && model.inputs().size() == 1 && model.outputs().size() == 1);
  const uint16_t fixed[3] = {one, one, one};
  Tensors none;
  CHECK(model.run({{"bfloat16", {3}, fixed, 6}}, none).code() == "E_LAUNCH_BAD_LAYOUT");
  std::array<std::atomic<int>, 201> seen = {};
  on_four_threads([&](int) {
    for (int turn = 0; turn < 50; turn++) {
      uint16_t x[3] = {one, one, one};
      Tensors out;
      CHECK(model.run({{"bfloat16", {3}, x, sizeof x}}, out).ok() && x[2] == minus_one);
      uint32_t bits = uint32_t{*static_cast<uint16_t*>(out[0].memory.get())} << 16;
      float total;
      std::memcpy(&total, &bits, 4);
      seen.at(static_cast<size_t>(total))++;
    }
  });
  for (int total = 1; total <= 200; total++) CHECK(seen[total] == 1);
}

void misuse(const char* path) {
  Model model;
  Tensors out;
  std::vector<int64_t> ids = {2, 1};
  CHECK(model.run({}, out).code() == "E_LAUNCH_INVALID_ARGUMENT" && model.inputs().empty());
  CHECK(model.load(path, {-1}).code() == "E_INVALID_OPTION");
  CHECK(model.load(path, {1, -1.0}).code() == "E_INVALID_OPTION");
  CHECK(model.load(path, {1, 1e-9}).ok());
  CHECK(model.run({{ids, {2}}}, out).code() == "E_TIMEOUT");
  CHECK(model.load(path).code() == "TESSERA_OK");
  CHECK(model.load("no such file").code() == "E_ARTIFACT_IO");
  CHECK(model.load(path + std::string("\0x", 2)).code() == "E_INVALID_OPTION");
  CHECK(model.inputs()[0].name == "ids" && model.outputs()[1].shape == (tessera::Shape{1, -1}));

  char unaligned[24];
  char* odd = unaligned + (reinterpret_cast<uintptr_t>(unaligned) % 2 ? 0 : 1);
  std::memcpy(odd, ids.data(), 16);
  CHECK(model.run({{"int64", {2}, odd, 16}}, out).ok() && out[0].data<float>()[0] == 4);
  CHECK(!out[0].data<double>());
  const void* null = nullptr;
  CHECK(model.run({{"int64", {2}, null, 16}}, out).code() == "E_LAUNCH_INVALID_ARGUMENT");
  CHECK(model.run({{ids, {3}}}, out).code() == "E_LAUNCH_INVALID_ARGUMENT");
  CHECK(model.run({{ids, {-2}}}, out).code() == "E_LAUNCH_INVALID_SHAPE");
  CHECK(model.run({{ids, {(1LL << 61) + 2}}}, out).code() == "E_LAUNCH_INVALID_SHAPE");
  CHECK(out[0].size() == 2 && out[0].data<float>()[1] == 2);  // from the last call that worked
  Model moved = std::move(model);
  CHECK(moved.run({{"int64", {0}, null, 0}}, out).ok() && out[1].size() == 0);
}

// The weights may be large, and the file may hold more of them for other CPUs.
void overwritten(const char* path) {
  Model shared, model;
  CHECK(shared.load(path, {1, 0, true}).ok());
  call_sample(shared, 9, 0);
  long before = resident_bytes();
  CHECK(model.load(path, {1}).ok());
  std::cout << resident_bytes() - before << std::endl;
  std::ofstream(path) << std::string(1 << 17, 'x');
  call_sample(model, 9, 0);
  CHECK(!truncate(path, 0));
  call_sample(model, 9, 0);
}

// Prints how many CPUs the caller may use after a call, and then each worker.
void threads(const char* path) {
  Model model;
  CHECK(model.load(path).ok());
  call_sample(model, 20000, 0);
  DIR* folder = opendir("/proc/self/task");
  while (dirent* entry = readdir(folder)) {
    cpu_set_t mask;
    int thread = std::atoi(entry->d_name);
    if (thread && !sched_getaffinity(thread, sizeof mask, &mask)) {
      std::cout << CPU_COUNT(&mask) << ' ';
    }
  }
  closedir(folder);
}

// Loads the file again for each line of input, and prints the status.
void watch(const char* path) {
  for (std::string line; std::getline(std::cin, line);) {
    tessera::Status status = Model().load(path);
    std::cout << status.code() << '\t' << status.message() << '\t' << status.where() << std::endl;
  }
}

// Makes a call for each line of input, and prints the status. A line has a part for each tensor,
// "dtype offset bytes writable sizes...", which describes a view of one zeroed buffer.
void answer(const char* path) {
  Model model;
  CHECK(model.load(path).ok());
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<char> memory(4096);
    std::vector<tessera::View> inputs;
    std::istringstream parts(line);
    for (std::string part, dtype; std::getline(parts, part, ',');) {
      std::istringstream words(part);
      size_t offset, bytes;
      bool writable;
      words >> dtype >> offset >> bytes >> writable;
      tessera::View& view = inputs.emplace_back(dtype, tessera::Shape{}, &memory[offset], bytes);
      view.writable = writable;
      for (int64_t size; words >> size;) view.shape.push_back(size);
    }
    Tensors out;
    tessera::Status status = model.run(inputs, out);
    std::cout << status.code() << '\t' << status.message() << '\t' << status.hint() << '\n';
  }
}

// The model is kernels.c with x as state. Each child of a fork calls it, although another thread
// of the parent is nearly always in a call.
void forks(const char* path) {
  Model model;
  CHECK(model.load(path, {1}).ok());
  auto call = [&](int64_t mode) {
    Tensors out;
    CHECK(model.run({{"int64", {}, &mode, sizeof mode}}, out).ok());
  };
  std::atomic<bool> done = false;
  std::thread caller([&] {
    for (; !done; usleep(1)) call(6);  // that mode repeats the kernel 2,000 times
  });
  for (int turn = 0, status = 0; turn < 10; turn++) {
    usleep(1000);
    if (!fork()) alarm(120), call(0), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
  }
  done = true;
  caller.join();
}

int main(int, char** argv) {
  std::pair<std::string, void (*)(const char*)> cases[] = {
      {"calls", calls},     {"loads", loads},   {"state", state},     {"misuse", misuse},
      {"watch", watch},     {"forks", forks},   {"threads", threads}, {"overwritten", overwritten},
      {"growing", growing}, {"answer", answer}};
  for (const auto& [name, run] : cases) {
    if (name == argv[1]) return run(argv[2]), 0;
  }
  return 2;
}
