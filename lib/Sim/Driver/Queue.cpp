#include "Queue.h"
#include "Machine.h"

#include <chrono>

namespace tegula::sim::driver {
namespace {

/// A full queue makes the host wait on hardware too.
constexpr size_t kQueueDepth = 1024;

void forbidImplicitCapture(const Stream &legacy) {
  for (auto &capture : machine().captures)
    for (auto &stream : capture->streams)
      if (stream->blocking && stream->context == legacy.context)
        capture->invalidate(STREAM_CAPTURE_IMPLICIT,
                            "the legacy stream was used while a blocking stream was capturing");
}

void record(Stream &stream, Graph::Node node) {
  require(!stream.capture->invalidated, "an earlier call broke the capture",
          STREAM_CAPTURE_INVALIDATED);
  if (!node.action)
    return;
  stream.capture->graph.nodes.push_back(std::move(node));
  ++stream.progress[stream.handle];
}

} // namespace

void Capture::invalidate(Result code, const char *reason) {
  invalidated = true;
  fail(code, "%s", reason);
}

std::shared_ptr<Stream> streamOf(Handle handle) {
  if (handle > kPerThreadStream) {
    auto stream = machine().streams.get(handle);
    stream->context->checkUsable();
    return stream;
  }
  Context &context = currentContext();
  bool perThread = handle == kPerThreadStream;
  auto &stream = perThread ? context.threadStreams[std::this_thread::get_id()] : context.legacy;
  if (!stream)
    stream = std::make_shared<Stream>(&context, perThread ? newHandle() : kLegacyStream);
  return stream;
}

std::shared_ptr<Work> submit(Stream &stream, Action action, std::shared_ptr<Work> prerequisite) {
  stream.lastTraffic.reset();
  if (stream.capture) {
    record(stream, {std::move(action), false});
    return nullptr;
  }
  Context &context = *stream.context;
  if (context.queued.size() >= kQueueDepth)
    drain(context);
  auto work = std::make_shared<Work>(&context, std::move(action));
  if (stream.handle == kLegacyStream) {
    forbidImplicitCapture(stream);
    work->after.swap(context.blockingSinceLegacy);
  } else if (stream.blocking) {
    if (context.legacy)
      work->after.push_back(context.legacy->last);
    context.blockingSinceLegacy.push_back(work);
  }
  work->after.push_back(stream.last);
  work->after.push_back(std::move(prerequisite));
  context.queued.push_back(work);
  return stream.last = work;
}

void submitToHost(Stream &stream, Action action) {
  stream.lastTraffic.reset();
  if (stream.capture)
    return record(stream, {std::move(action), true});
  complete(*submit(stream, nullptr));
  struct Unlocked {
    Unlocked() {
      thisThread().inCallback = true;
      machine().lock.unlock();
    }
    ~Unlocked() {
      machine().lock.lock();
      thisThread().inCallback = false;
    }
  } unlocked;
  action();
}

void complete(Work &work) {
  if (work.done)
    return;
  work.done = true;
  for (auto &earlier : std::exchange(work.after, {}))
    if (earlier)
      complete(*earlier);
  Action action = std::exchange(work.action, nullptr);
  if (action && !work.context->sticky) {
    try {
      action();
    } catch (Failure &failure) {
      work.context->raise(std::move(failure));
    } catch (const std::exception &error) {
      work.context->raise({UNKNOWN, std::string("the simulator failed: ") + error.what()});
    }
  }
  using Milliseconds = std::chrono::duration<double, std::milli>;
  work.finishedAt = Milliseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void finish(Stream &stream) {
  if (stream.capture)
    stream.capture->invalidate(STREAM_CAPTURE_UNSUPPORTED, "a capturing stream was waited for");
  complete(*submit(stream, nullptr));
  stream.context->checkUsable();
}

void finish(Context &context) {
  for (auto &capture : machine().captures)
    if (capture->streams.front()->context == &context)
      capture->invalidate(STREAM_CAPTURE_UNSUPPORTED, "a capturing context was waited for");
  drain(context);
  context.checkUsable();
}

void drain(Context &context) {
  // Newest first, so that streams which nothing orders run against the order of submission.
  auto queued = std::exchange(context.queued, {});
  for (auto work = queued.rbegin(); work != queued.rend(); ++work)
    complete(**work);
  context.blockingSinceLegacy.clear();
}

void drainAll() {
  for (auto &[handle, context] : machine().contexts.all)
    drain(*context);
}

void forbidDuringCapture(const char *call) {
  CaptureMode mode = thisThread().captureMode;
  if (mode == CaptureMode::Relaxed)
    return;
  for (auto &capture : machine().captures) {
    bool forbids = capture->thread == std::this_thread::get_id()
                       ? capture->mode != CaptureMode::Relaxed
                       : capture->mode == CaptureMode::Global && mode == CaptureMode::Global;
    if (forbids)
      capture->invalidate(STREAM_CAPTURE_UNSUPPORTED,
                          (std::string(call) + " was called during a capture").c_str());
  }
}

void endCapture(Capture &capture) {
  capture.ended = true;
  for (auto &stream : std::exchange(capture.streams, {})) {
    stream->capture.reset();
    stream->progress.clear();
    stream->lastTraffic.reset();
  }
  std::erase_if(machine().captures, [&](auto &each) { return each.get() == &capture; });
}

} // namespace tegula::sim::driver
