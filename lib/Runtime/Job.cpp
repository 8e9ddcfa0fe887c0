// A program that waits for a later one keeps its thread, so the later one needs another. Threads
// are added when every worker is stuck, and retire when enough others are running again.

#include "Job.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>

namespace tegula::runtime {
namespace {

using namespace std::chrono_literals;

/// Batches of programs grow up to this, so that threads finish together.
constexpr auto kLongestBatch = 2ms;
/// A claim costs about 1 µs: its counter comes from another core, and its data starts a new stream.
constexpr auto kShortestBatch = 4us;
/// A thread takes a share up to the first of these at once, and most of one up to the second.
constexpr auto kWholeShare = 50us, kShortShare = 200us;
constexpr auto kInterruptPeriod = 50ms;
/// A few times what it costs to start a thread, or to wake one.
constexpr auto kLongSpin = 200us;
/// Sleeps grow to this much for each worker, so that waking up takes a fraction of one core.
constexpr auto kSleepPerWorker = 20us;
/// A loop that works may be waiting too. It gets this long for each worker before more are added.
constexpr auto kPatiencePerWorker = 10ms;
/// Until then, the host may still change what the programs wait for.
constexpr auto kDeadlockPatience = 2s;
/// Up to this many workers for each thread, one is added for each that spins, to keep cores busy.
constexpr int kEagerWorkersPerThread = 4;

thread_local Scratch keptScratch;

} // namespace

void *Scratch::reserve(size_t bytes, bool mayUseHugePages) {
  if (bytes <= capacity)
    return memory;
  // On one huge page, packed panels spread evenly over a physically indexed L2 cache.
  size_t alignment = mayUseHugePages && bytes >= (size_t{128} << 10) ? size_t{2} << 20 : 4096;
  std::free(memory);
  capacity = (bytes + alignment - 1) / alignment * alignment;
  if (!(memory = std::aligned_alloc(alignment, capacity)))
    capacity = 0;
#ifdef MADV_HUGEPAGE
  else if (alignment > 4096)
    madvise(memory, capacity, MADV_HUGEPAGE);
#endif
  return memory;
}

/// A thread gets the same part of each grid, as it does in PyTorch's loops, so that it finds its
/// data in its own cache. Only then does it help the others.
void Job::divide(Clock::duration each) {
  if (kernel.mayWait || !shares.empty())
    return;
  int64_t share = (programs - 1) / threads + 1, done = whole.next.load(), start = 0;
  shares = std::vector<Share>(std::min<int64_t>(threads, programs));
  for (int64_t rank = 0, count = shares.size(); rank < count; ++rank) {
    shares[rank].next.store(std::max(start, done), std::memory_order_relaxed);
    shares[rank].end = start += programs / count + (rank < programs % count);
  }
  if (each <= 0ns)
    return;
  firstBatch = laterBatch = std::clamp<int64_t>(kShortestBatch / each, 1, share);
  if (share <= kWholeShare / each)
    firstBatch = share;
  else if (share <= kShortShare / each)
    firstBatch = std::max(laterBatch, share * 3 / 4);
}

void Job::askAboutInterrupt() {
  // The exception of one that already came is still set, and no Python may run under it.
  if (interrupted && outcome() != Outcome::Interrupted && interrupted())
    state.store(Outcome::Interrupted);
}

void Job::watch(Clock::time_point now) {
  if (asked == Clock::time_point())
    asked = now;
  if (now - asked > kInterruptPeriod) {
    asked = now;
    askAboutInterrupt();
  }
}

void Job::fail(const TegulaFault &record) {
  Outcome expected = Outcome::Done;
  if (state.compare_exchange_strong(expected, Outcome::Fault))
    *fault = record;
}

void Job::waitForWorkers() {
  auto idle = [&] { return workers.load() == 0; };
  // An extra thread leaves under the mutex, and nothing else waits for it to be done with that.
  if (spinUntil(idle) && !hasExtraThreads.load())
    return;
  leaderSleeps.store(true);
  std::unique_lock lock(mutex);
  while (!allLeft.wait_for(lock, 10ms, idle)) {
    lock.unlock();
    watch(Clock::now());
    if (outcome() == Outcome::Interrupted)
      preempt(this);
    lock.lock();
  }
}

bool Job::addThreads(int count) {
  int64_t fitting = TEGULA_MOST_WAITING_BYTES / std::max<size_t>(kernel.scratchBytes, 1);
  int64_t room = std::min<int64_t>(TEGULA_MOST_WAITING_PROGRAMS, fitting) - workers.load();
  hasExtraThreads.store(true);
  int added = 0;
  for (int64_t wanted = std::min({int64_t{count}, room, unclaimed()}); added < wanted; ++added) {
    auto worker = std::make_unique<Worker>(*this, Worker::Role::Extra);
    auto work = [this, extra = worker.get()] {
      extra->help();
      std::lock_guard lock(mutex);
      delete extra;
      allLeft.notify_one();
    };
    if (!worker->hasScratch() || !startThread(work))
      break;
    worker.release();
  }
  epoch.fetch_add(added);
  return added > 0;
}

Worker::Worker(Job &job, Role role, int rank) : job(job), role(role), rank(rank) {
  job.workers.fetch_add(1);
  // The thread's own is in use if a signal handler launches in the middle of a program.
  if (role != Role::Extra && !std::exchange(keptScratch.inUse, true))
    scratch = &keptScratch;
  else if (role == Role::Leader)
    job.isNested = true;
  size_t bytes = std::max<size_t>(job.kernel.scratchBytes, TEGULA_SCRATCH_HEADER);
  if (void *memory = scratch->reserve(bytes, scratch != &own)) {
    header = static_cast<TegulaHeader *>(std::memset(memory, 0, TEGULA_SCRATCH_HEADER));
    header->pause = pause;
    header->begin_atomics = job.isNested ? nullptr : beginAtomics;
    header->caller = this;
  }
}

Worker::~Worker() {
  if (pass != AtomicsGate::Pass::None)
    gate->leave(pass, job.outcome() == Outcome::Interrupted);
  scratch->inUse = false;
  if (job.workers.fetch_sub(1) == 1 && role == Role::Helper && job.leaderSleeps.load()) {
    std::lock_guard lock(job.mutex);
    job.allLeft.notify_one();
  }
}

bool Worker::claim(Share &share, int64_t fewest, int64_t most, bool shared) {
  first = share.next.load(std::memory_order_relaxed);
  do {
    if (first >= share.end || job.isStopped())
      return false;
    // Shared batches shrink towards the end, so that the threads finish together.
    int64_t left = share.end - first;
    int64_t count = std::clamp<int64_t>(shared ? left / 4 : left, 1, most);
    end = first + (job.kernel.mayWait ? 1 : std::min(left, std::max(count, fewest)));
  } while (!share.next.compare_exchange_weak(first, end, std::memory_order_relaxed));
  return true;
}

int64_t Worker::runBatch(int64_t most, bool shared) {
  int64_t fewest = !shared ? 1 : std::exchange(hasShared, true) ? job.laterBatch : job.firstBatch;
  if (size_t count = job.shares.size()) {
    while (emptiedShares < count &&
           !claim(job.shares[(rank + emptiedShares) % count], fewest, most, shared))
      ++emptiedShares;
    if (emptiedShares == count)
      return 0;
  } else if (!claim(job.whole, fewest, most, shared)) {
    return 0;
  }
  header->has_worked = true;
  if (runPreemptibly(&job, role == Role::Leader && job.interrupted) && failed)
    job.fail(record);
  setSpinning(false);
  return end - first;
}

void Worker::run() {
  failed = job.kernel.entry(job.arguments, job.grid, first, end, header, &record);
}

bool Worker::mustLeave() {
  if (role == Role::Leader)
    job.askAboutInterrupt();
  return job.outcome() == Outcome::Interrupted;
}

int64_t Worker::nextBatchLimit(int64_t ran, Clock::duration took) {
  return std::clamp<int64_t>(ran * (kLongestBatch / std::max<Clock::duration>(took, 1ns)), 1,
                             ran * 8);
}

void Worker::help() {
  auto before = Clock::now();
  for (int64_t limit = 1, ran; hasScratch() && (ran = runBatch(limit, true));) {
    if (role == Role::Extra && job.workers.load() - job.spinning.load() > job.threads)
      return;
    auto now = Clock::now();
    limit = nextBatchLimit(ran, now - before);
    before = now;
  }
}

int32_t Worker::pause(TegulaHeader *header, int32_t reason, int64_t position) {
  hold();
  if (reason == TEGULA_BEFORE_LIBRARY_CALL)
    return 0;
  auto &worker = *static_cast<Worker *>(header->caller);
  auto now = Clock::now();
  if (reason == TEGULA_IN_LOOP)
    worker.letOthersRun(now, position);
  if (worker.role == Role::Leader)
    worker.job.watch(now);
  release();
  return worker.job.isStopped();
}

int32_t *Worker::beginAtomics(TegulaHeader *header, const uint64_t *arguments, uint64_t locked) {
  auto &worker = *static_cast<Worker *>(header->caller);
  if (worker.pass == AtomicsGate::Pass::None) {
    hold();
    bool wantsLocks = locked != 0;
    for (; locked && wantsLocks; locked &= locked - 1)
      wantsLocks = isPrivateMemory(arguments[std::countr_zero(locked)]);
    worker.gate = &AtomicsGate::get();
    worker.pass = worker.gate->enter(&worker.job, wantsLocks, [&] { return worker.mustLeave(); });
    release();
    if (worker.pass == AtomicsGate::Pass::None)
      abandon();
  }
  return worker.pass == AtomicsGate::Pass::Locks ? worker.gate->locks() : nullptr;
}

void Worker::setSpinning(bool spins) {
  if (std::exchange(isSpinning, spins) == spins)
    return;
  job.spinning.fetch_add(spins ? 1 : -1);
  job.epoch.fetch_add(1);
}

void Worker::letOthersRun(Clock::time_point now, int64_t position) {
  bool hasMoved = std::exchange(lastPosition, position) != position;
  bool hasWorked = std::exchange(header->has_worked, false);
  if (!isSpinning)
    spinStart = now;
  setSpinning(!hasMoved && !hasWorked);

  int workers = job.workers.load();
  if (int64_t left = job.unclaimed()) {
    if (std::exchange(lastUnclaimed, left) != left)
      lastClaim = now;
    bool coresAreIdle = now - spinStart > kLongSpin &&
                        workers - job.spinning.load() < job.threads &&
                        workers < kEagerWorkersPerThread * job.threads;
    bool isOverdue = now - lastClaim > kPatiencePerWorker * workers;
    if (coresAreIdle || isOverdue) {
      lastClaim = now;
      std::lock_guard lock(job.mutex);
      if (job.workers.load() == workers)
        job.addThreads(1 + workers / 4);
    }
    if (isSpinning)
      reportStuck(now);
  }
  if (!isSpinning)
    return;
  if (now - spinStart < kLongSpin)
    std::this_thread::yield();
  else
    std::this_thread::sleep_for(
        std::min<Clock::duration>((now - spinStart) / 8, kSleepPerWorker * workers));
}

void Worker::reportStuck(Clock::time_point now) {
  // A worker counts only once it has looked at memory for a whole pause in which nothing changed.
  if (uint64_t epoch = job.epoch.load(); std::exchange(lastEpoch, epoch) != epoch) {
    epochStart = now;
    isCounted = false;
    return;
  }
  std::lock_guard lock(job.mutex);
  if (job.epoch.load() != lastEpoch)
    return;
  if (std::exchange(job.stuckEpoch, lastEpoch) != lastEpoch)
    job.stuck = 0;
  job.stuck += !std::exchange(isCounted, true);
  int workers = job.workers.load();
  if (job.stuck >= workers && !job.addThreads(1 + workers / 4) && job.unclaimed() &&
      now - epochStart > kDeadlockPatience)
    job.fail({.site = TEGULA_SITE_DEADLOCK, .program = {}, .lane = 0, .detail = workers});
}

} // namespace tegula::runtime
