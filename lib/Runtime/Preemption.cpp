#include "Preemption.h"

#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_set>

namespace tegula::runtime {
namespace {

/// As in Go's runtime: it is ignored by default, and debuggers pass it on in silence.
constexpr int kSignal = SIGURG;
constexpr long kTickNanoseconds = 50'000'000;

struct Section {
  Preemptible &code;
  bool ticks;
  volatile sig_atomic_t held = true;
  sigjmp_buf exit;
};

struct Thread {
  Thread();
  ~Thread();
  void armTimer();

  pthread_t handle = pthread_self();
  std::atomic<Section *> section = nullptr;
  std::atomic<const void *> group = nullptr;
  /// It counts CPU time and fires once, so a thread that waits or has stopped launching gets none.
  timer_t timer{};
  bool hasTimer = false;
  volatile sig_atomic_t isArmed = false;
};

struct Registry {
  std::mutex mutex;
  std::unordered_set<Thread *> threads;
};

Registry *registry;
struct sigaction otherAction;
thread_local Thread *existing;

/// Tells our signals from those of a socket or of another library.
sigval ourMark() { return {.sival_ptr = &registry}; }

void onSignal(int number, siginfo_t *info, void *context) {
  bool hasValue = info->si_code == SI_TIMER || info->si_code == SI_QUEUE;
  if (!hasValue || info->si_value.sival_ptr != ourMark().sival_ptr) {
    if (otherAction.sa_flags & SA_SIGINFO)
      otherAction.sa_sigaction(number, info, context);
    else if (otherAction.sa_handler != SIG_DFL && otherAction.sa_handler != SIG_IGN)
      otherAction.sa_handler(number);
    return;
  }
  Thread *thread = existing;
  if (!thread)
    return;
  thread->isArmed = false;
  Section *section = thread->section.load(std::memory_order_acquire);
  if (!section || section->held)
    return;
  int savedErrno = errno;
  section->held = true;
  if (section->code.mustLeave())
    siglongjmp(section->exit, 1);
  section->held = false;
  if (section->ticks)
    thread->armTimer();
  errno = savedErrno;
}

void install() {
  registry = new Registry;
  // A forked child has only the forking thread, and none of its timers.
  pthread_atfork(nullptr, nullptr, [] {
    registry = new Registry;
    if (existing) {
      existing->hasTimer = false;
      existing->isArmed = false;
      registry->threads.insert(existing);
    }
  });
  struct sigaction action{};
  action.sa_sigaction = onSignal;
  sigaction(kSignal, nullptr, &otherAction);
  // The jump restores no mask. A library in Go needs its handler to stay on the alternate stack.
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER | (otherAction.sa_flags & SA_ONSTACK);
  sigaction(kSignal, &action, nullptr);
}

Thread::Thread() {
  static std::once_flag once;
  std::call_once(once, install);
  std::lock_guard lock(registry->mutex);
  registry->threads.insert(existing = this);
}

Thread::~Thread() {
  existing = nullptr;
  if (hasTimer)
    timer_delete(timer);
  std::lock_guard lock(registry->mutex);
  registry->threads.erase(this);
}

void Thread::armTimer() {
  if (isArmed)
    return;
  isArmed = true;
  if (!hasTimer) {
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = kSignal;
    event.sigev_value = ourMark();
    event._sigev_un._tid = static_cast<pid_t>(syscall(SYS_gettid));
    hasTimer = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) == 0;
  }
  itimerspec once{{0, 0}, {0, kTickNanoseconds}};
  if (hasTimer)
    timer_settime(timer, 0, &once, nullptr);
}

Thread &thisThread() {
  thread_local Thread thread;
  return thread;
}

} // namespace

bool Preemptible::runPreemptibly(const void *group, bool ticks) {
  Thread &thread = thisThread();
  // `mustLeave` runs Python's signal handlers, which may launch too.
  Section section{*this, ticks}, *outer = thread.section.load(std::memory_order_relaxed);
  const void *outerGroup = thread.group.load(std::memory_order_relaxed);
  thread.section.store(&section, std::memory_order_release);
  thread.group.store(group, std::memory_order_relaxed);
  femode_t modes;
  fegetmode(&modes);
  bool finished = false;
  if (sigsetjmp(section.exit, 0)) {
    fesetmode(&modes); // A handler starts with the default ones.
  } else {
    release();
    run();
    section.held = true;
    finished = true;
  }
  thread.section.store(outer, std::memory_order_release);
  thread.group.store(outerGroup, std::memory_order_relaxed);
  return finished;
}

void Preemptible::hold() {
  existing->section.load(std::memory_order_relaxed)->held = true;
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void Preemptible::release() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  Section &section = *existing->section.load(std::memory_order_relaxed);
  // In this order, a tick between the two is not the last one.
  section.held = false;
  if (section.ticks)
    existing->armTimer();
}

void Preemptible::abandon() {
  hold();
  siglongjmp(existing->section.load(std::memory_order_relaxed)->exit, 1);
}

void preempt(const void *group) {
  thisThread();
  std::lock_guard lock(registry->mutex);
  for (Thread *thread : registry->threads)
    if (thread->group.load() == group)
      pthread_sigqueue(thread->handle, kSignal, ourMark());
}

bool startThread(std::function<void()> work) {
  sigset_t blocked, previous;
  sigfillset(&blocked);
  for (int own : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, kSignal})
    sigdelset(&blocked, own);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous); // The new thread inherits this mask.
  bool started = true;
  try {
    std::thread(std::move(work)).detach();
  } catch (const std::system_error &) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return started;
}

} // namespace tegula::runtime
