// One launch, and the threads that run its programs.
#pragma once

#include "AtomicsGate.h"
#include "Preemption.h"

#include "tegula/Runtime/Pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace tegula::runtime {

using Clock = std::chrono::steady_clock;

/// Long enough to bridge the Python between two launches, short enough to leave PyTorch its cores.
constexpr std::chrono::microseconds kSpinTime{150};

template <typename Condition> bool spinUntil(Condition holds) {
  if (holds())
    return true;
  for (auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;)
    for (int i = 0; i < 16; ++i) {
      if (holds())
        return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  return false;
}

/// Programs that follow each other. Any thread may claim the next ones.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

class Job {
public:
  Job(const CpuKernel &kernel, const uint64_t *arguments, const int32_t *grid, int64_t programs,
      int threads, TegulaFault *fault, bool (*interrupted)())
      : kernel(kernel), programs(programs), threads(threads), arguments(arguments), grid(grid),
        fault(fault), interrupted(interrupted), whole{0, programs} {}

  /// Until it is divided, which a kernel that may wait never is.
  int64_t unclaimed() const { return programs - whole.next.load(std::memory_order_relaxed); }
  Outcome outcome() const { return state.load(); }
  /// Gives each thread its share, in batches for programs that take about `each`, or 0 if unknown.
  void divide(Clock::duration each);
  /// On the launching thread: asks about Ctrl-C, unless it just has.
  void watch(Clock::time_point now);
  /// On the launching thread, once it has no more to run. It keeps watching.
  void waitForWorkers();

  const CpuKernel &kernel;
  const int64_t programs;
  const int threads;

private:
  friend class Worker;

  bool isStopped() const { return outcome() != Outcome::Done; }
  void askAboutInterrupt();
  void fail(const TegulaFault &record);
  /// Needs `mutex`. False if not one could start.
  bool addThreads(int count);

  const uint64_t *arguments;
  const int32_t *grid;
  TegulaFault *fault;
  bool (*interrupted)();
  Clock::time_point asked;
  /// Launched by a signal handler, in the middle of a program that it therefore cannot wait for.
  bool isNested = false;
  /// The fewest programs in a thread's first shared batch, and in its others.
  int64_t firstBatch = 1, laterBatch = 1;

  std::atomic<Outcome> state = Outcome::Done;
  /// By the rank of the thread that starts on each. None until the job is divided.
  std::vector<Share> shares;
  Share whole;

  std::atomic<int> workers = 0;
  std::atomic<bool> leaderSleeps = false, hasExtraThreads = false;

  /// It changes whenever a worker starts or stops spinning.
  alignas(64) std::atomic<uint64_t> epoch = 1;
  std::atomic<int> spinning = 0;
  std::mutex mutex;
  std::condition_variable allLeft;
  /// How many workers have looked at memory since `stuckEpoch` began, and still spin.
  int stuck = 0;
  uint64_t stuckEpoch = 0;
};

class Scratch {
public:
  ~Scratch() { std::free(memory); }
  void *reserve(size_t bytes, bool mayUseHugePages);

  bool inUse = false;

private:
  void *memory = nullptr;
  size_t capacity = 0;
};

/// One thread's part of a job.
class Worker final : Preemptible {
public:
  enum class Role {
    Leader, ///< The launching thread.
    Helper, ///< Of the pool, or of OpenMP's team.
    Extra   ///< Started because programs wait, and for this launch alone.
  };

  Worker(Job &job, Role role, int rank = 0);
  ~Worker();

  bool hasScratch() const { return header; }
  /// Claims and runs the next programs, no more than `most` or the job's plan, and returns how
  /// many. Programs that may wait go in order, so every one before a running one has a thread too.
  int64_t runBatch(int64_t most, bool shared);
  /// Runs batches until none is left.
  void help();
  static int64_t nextBatchLimit(int64_t ran, Clock::duration took);

private:
  bool claim(Share &share, int64_t fewest, int64_t most, bool shared);
  void run() override;
  bool mustLeave() override;
  static int32_t pause(TegulaHeader *header, int32_t reason, int64_t position);
  static int32_t *beginAtomics(TegulaHeader *header, const uint64_t *arguments, uint64_t locked);
  void letOthersRun(Clock::time_point now, int64_t position);
  void reportStuck(Clock::time_point now);
  void setSpinning(bool spins);

  Job &job;
  Role role;
  size_t rank, emptiedShares = 0;
  Scratch own, *scratch = &own;
  TegulaHeader *header = nullptr;
  int64_t first = 0, end = 0;
  bool hasShared = false;
  TegulaFault record;
  int32_t failed = 0;
  AtomicsGate *gate = nullptr;
  AtomicsGate::Pass pass = AtomicsGate::Pass::None;

  bool isSpinning = false, isCounted = false;
  int64_t lastPosition = 0, lastUnclaimed = -1;
  uint64_t lastEpoch = 0;
  Clock::time_point spinStart, epochStart, lastClaim;
};

} // namespace tegula::runtime
