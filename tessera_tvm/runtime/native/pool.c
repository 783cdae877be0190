/* The thread pool that runs parallel loops.
 *
 * A launch splits its tasks into one contiguous range for each thread. A thread takes tasks from
 * the front of its own range, then from the back of the others'. Tasks are only ever claimed, never
 * assigned, so a worker that is asleep or descheduled delays nobody: its range is stolen. */
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define LINE 128 /* two cache lines, since x86 prefetches them in pairs */
#define MAX_TASKS 4096
#define SPIN_NS 1000000   /* an idle worker sleeps after this long */
#define YIELD_NS 20000    /* a waiting thread offers its core to others after this long */
#define SPINS_PER_POLL 64 /* between reads of the clock */
#define STACK_BYTES ((size_t)16 << 20)

typedef struct {
  Task task;
  void* closure;
  Failure* failure;
  int32_t tasks;
  int32_t slots; /* how many threads were given a range */
} Job;

/* The job shares a cache line with the range, so a worker starts after one miss. A worker may read
 * the job only after it has claimed a task, since that keeps the launch from ending. */
typedef struct {
  _Alignas(LINE) _Atomic uint64_t range; /* first task << 32 | one past the last */
  Job job;
  pthread_t worker;
} Slot;

static struct {
  _Alignas(LINE) Slot* slots; /* slot 0 is the caller's */
  int threads;
  atomic_bool stopping;

  /* Used only by the caller that holds `busy`. */
  _Alignas(LINE) atomic_bool busy;
  int running; /* threads, the caller included; 0 before the first launch */
  uint64_t awaited; /* the value of `finished` at which the launch is complete */

  _Alignas(LINE) _Atomic uint64_t finished; /* tasks that workers have ever run */
  atomic_bool failed;

  _Alignas(LINE) atomic_bool has_sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t wakeup;
} pool;

static inline void cpu_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

typedef struct {
  unsigned spins;
  int64_t since;
} Wait;

/* Makes one step of a busy wait. Returns false once the thread should sleep instead. */
static inline bool spin(Wait* wait) {
  cpu_relax();
  if (++wait->spins % SPINS_PER_POLL) return true;
  int64_t now = now_ns();
  if (!wait->since) wait->since = now;
  if (now - wait->since > YIELD_NS) sched_yield();
  return now - wait->since < SPIN_NS;
}

static inline uint64_t make_range(uint64_t first, uint64_t end) { return first << 32 | end; }
static inline uint32_t first_of(uint64_t range) { return (uint32_t)(range >> 32); }
static inline uint32_t end_of(uint64_t range) { return (uint32_t)range; }
static inline uint32_t length_of(uint64_t range) { return end_of(range) - first_of(range); }

/* Takes a few tasks from one end of a slot: fewer as it empties, so that threads end together. */
static uint64_t claim(Slot* slot, bool from_front) {
  uint64_t range = atomic_load_explicit(&slot->range, memory_order_relaxed);
  while (length_of(range)) {
    uint32_t count = 1 + length_of(range) / 16;
    uint32_t cut = from_front ? first_of(range) + count : end_of(range) - count;
    uint64_t front = make_range(first_of(range), cut), back = make_range(cut, end_of(range));
    if (atomic_compare_exchange_weak(&slot->range, &range, from_front ? back : front)) {
      return from_front ? front : back;
    }
  }
  return 0;
}

static bool run_tasks(const Job* job, uint64_t range) {
  TaskGroup group = {.num_task = job->tasks};
  for (uint32_t index = first_of(range); index < end_of(range); index++) {
    if (job->task((int)index, &group, job->closure)) return false;
  }
  return true;
}

/* Runs tasks until none is left to claim, and returns how many it ran. */
static uint32_t claim_and_run(int own, Thread* thread) {
  uint32_t done = 0;
  int slots = own ? own + 1 : pool.slots[0].job.slots;
  for (int step = 0; step < slots; step++) {
    Slot* slot = &pool.slots[(own + step) % slots];
    for (uint64_t range; (range = claim(slot, step == 0)); done += length_of(range)) {
      slots = slot->job.slots;
      thread->failure = slot->job.failure;
      if (!run_tasks(&slot->job, range)) atomic_store(&pool.failed, true);
    }
  }
  return done;
}

static bool has_work_or_stop(Slot* slot) {
  return length_of(atomic_load(&slot->range)) || atomic_load(&pool.stopping);
}

static void sleep_until_woken(Slot* slot) {
  pthread_mutex_lock(&pool.mutex);
  atomic_store(&pool.has_sleepers, true);
  if (!has_work_or_stop(slot)) pthread_cond_wait(&pool.wakeup, &pool.mutex);
  pthread_mutex_unlock(&pool.mutex);
}

void pool_wake(void) {
  if (!atomic_load(&pool.has_sleepers)) return;
  pthread_mutex_lock(&pool.mutex);
  atomic_store(&pool.has_sleepers, false);
  pthread_mutex_unlock(&pool.mutex);
  pthread_cond_broadcast(&pool.wakeup);
}

static void* work(void* argument) {
  Slot* slot = argument;
  Thread thread = {0};
  this_thread = &thread;
  while (!atomic_load(&pool.stopping)) {
    uint32_t done = claim_and_run((int)(slot - pool.slots), &thread);
    if (done) atomic_fetch_add(&pool.finished, done);
    heap_reset(&thread.heap);
    for (Wait wait = {0}; !has_work_or_stop(slot);) {
      if (spin(&wait)) continue;
      sleep_until_woken(slot);
      wait = (Wait){0};
    }
  }
  heap_release(&thread.heap);
  return NULL;
}

/* Starts as many workers as the system allows. They block all signals but those of their own
 * faults, which would otherwise kill the process without running its crash handlers. */
static void start_workers(void) {
  static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  sigset_t blocked, previous;
  sigfillset(&blocked);
  for (size_t n = 0; n < sizeof faults / sizeof *faults; n++) sigdelset(&blocked, faults[n]);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  for (pool.running = 1; pool.running < pool.threads; pool.running++) {
    Slot* slot = &pool.slots[pool.running];
    if (pthread_create(&slot->worker, &attributes, work, slot)) break;
    pthread_setname_np(slot->worker, "tessera");
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static bool run_in_parallel(Job job, Thread* thread) {
  if (!pool.running) start_workers();
  job.slots = job.tasks < pool.running ? job.tasks : pool.running;
  for (int index = job.slots - 1; index >= 0; index--) {
    Slot* slot = &pool.slots[index];
    /* Rounding up gives an odd task to the caller, who starts first. */
    int first = (index * job.tasks + job.slots - 1) / job.slots;
    int end = ((index + 1) * job.tasks + job.slots - 1) / job.slots;
    slot->job = job;
    atomic_store_explicit(&slot->range, make_range(first, end), memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst); /* a worker sees its range, or we see it asleep */
  pool_wake();
  pool.awaited += job.tasks - claim_and_run(0, thread);
  for (Wait wait = {0}; atomic_load(&pool.finished) != pool.awaited;) spin(&wait);
  if (!atomic_load(&pool.failed)) return true;
  atomic_store(&pool.failed, false);
  return false;
}

int pool_launch(Task task, void* closure, int num_task) {
  Thread* thread = this_thread;
  int64_t tasks = num_task > 0 ? num_task : thread->expected_tasks;
  thread->expected_tasks = 0;
  if (tasks <= 0) tasks = pool.threads; /* TVM's tasks divide any loop among themselves */
  Job job = {task, closure, thread->failure, tasks < MAX_TASKS ? (int32_t)tasks : MAX_TASKS, 1};
  /* A nested loop, or a second caller, finds the pool busy and runs its tasks itself. */
  if (tasks == 1 || pool.threads == 1 || atomic_exchange(&pool.busy, true)) {
    return run_tasks(&job, make_range(0, job.tasks)) ? 0 : -1;
  }
  bool succeeded = run_in_parallel(job, thread);
  atomic_store_explicit(&pool.busy, false, memory_order_release);
  return succeeded ? 0 : -1;
}

/* Puts the pool in the state of having no workers, as it is at first and after a fork. */
static void reset(void) {
  if (pool.slots) memset(pool.slots, 0, pool.threads * sizeof(Slot));
  pool.running = 0;
  pool.finished = pool.awaited = 0;
  pool.busy = pool.failed = pool.has_sleepers = false;
  pthread_mutex_init(&pool.mutex, NULL);
  pthread_cond_init(&pool.wakeup, NULL);
}

EXPORT int32_t tessera_pool_open(int32_t threads) {
  if (threads < 1) return 1;
  pool.threads = threads;
  pool.slots = aligned_alloc(LINE, threads * sizeof(Slot));
  reset();
  return !pool.slots || pthread_atfork(NULL, NULL, reset);
}

EXPORT void tessera_pool_close(void) {
  atomic_store(&pool.stopping, true);
  pool_wake();
  for (int index = 1; index < pool.running; index++) pthread_join(pool.slots[index].worker, NULL);
  Slot* slots = pool.slots;
  pool.slots = NULL;
  free(slots);
}
