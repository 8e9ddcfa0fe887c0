#pragma once

// Work runs as late as the API allows: only when something waits for it, and with no more of the
// other work than it depends on. A missing synchronisation then gives a wrong result every time.

#include "Errors.h"
#include "tegula/Sim/Engine.h"

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

namespace tegula::sim::driver {

struct Context;
using Action = std::function<void()>;

struct Work {
  Context *context;
  Action action;
  std::vector<std::shared_ptr<Work>> after;
  bool done = false;
  double finishedAt = 0; ///< In milliseconds of the host's clock.
};

struct Graph {
  struct Node {
    Action action;
    bool onHost;
  };
  std::vector<Node> nodes; ///< In an order that respects every dependency.
};

/// For each stream of a capture, how many of its nodes come before some point.
using Progress = std::map<Handle, size_t>;

struct Stream;

struct Capture {
  Graph graph;
  CaptureMode mode;
  std::thread::id thread;
  Handle origin;
  std::vector<std::shared_ptr<Stream>> streams;
  bool invalidated = false, ended = false;

  [[noreturn]] void invalidate(Result code, const char *reason);
};

struct Stream {
  Context *context;
  Handle handle = 0;
  bool blocking = true; ///< Whether it synchronises with the legacy stream.
  int priority = 0;
  std::shared_ptr<Work> last;
  std::shared_ptr<Traffic> lastTraffic; ///< If the last thing submitted was a launch.
  std::shared_ptr<Capture> capture;
  Progress progress;
};

struct Event {
  Context *context;
  bool timed;
  std::shared_ptr<Work> work;
  std::shared_ptr<Capture> capture;
  Progress progress;
};

/// The stream with this handle. The default streams are those of the current context.
std::shared_ptr<Stream> streamOf(Handle handle);

/// Queues `action` after `prerequisite`. A capturing stream records it instead, and gives null.
std::shared_ptr<Work> submit(Stream &stream, Action action,
                             std::shared_ptr<Work> prerequisite = nullptr);
/// Runs `action` once the stream is idle, with the driver unlocked: it may wait for Python's lock.
void submitToHost(Stream &stream, Action action);

void complete(Work &work);
/// These two throw the context's sticky error, if it has one by then.
void finish(Stream &stream);
void finish(Context &context);
void drain(Context &context);
void drainAll();

/// Refuses a call that a capture in progress forbids, such as cuMemAlloc.
void forbidDuringCapture(const char *call);
void endCapture(Capture &capture);

} // namespace tegula::sim::driver
