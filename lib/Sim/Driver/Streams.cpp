// Streams, events and callbacks.

#include "Machine.h"

#include <algorithm>

using namespace tegula::sim::driver;

namespace {

constexpr int kLeastPriority = 0, kGreatestPriority = -5;
constexpr unsigned kNonBlocking = 1, kDisableTiming = 2, kInterprocess = 4;

/// Work that was pending is "not ready", but runs now, so that a polling loop ends.
void poll(const std::shared_ptr<Work> &work) {
  if (work && !work->done) {
    complete(*work);
    fail(NOT_READY, "the work had not finished");
  }
}

Event &uncaptured(Handle handle) {
  Event &event = *machine().events.get(handle);
  event.context->checkUsable();
  if (event.capture)
    event.capture->invalidate(CAPTURED_EVENT, "the event was recorded in a capturing stream");
  return event;
}

void joinCapture(const std::shared_ptr<Stream> &stream, const Event &event) {
  Capture &capture = *event.capture;
  require(!capture.ended, "the event belongs to a capture that has ended");
  if (stream->handle == kLegacyStream)
    capture.invalidate(STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
  if (!stream->capture) {
    stream->capture = event.capture;
    capture.streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    stream->capture->invalidate(STREAM_CAPTURE_MERGE, "the event belongs to another capture");
  }
  for (auto [source, count] : event.progress)
    stream->progress[source] = std::max(stream->progress[source], count);
}

} // namespace

extern "C" {

Result cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  return call([&] {
    currentContext();
    if (least)
      *least = kLeastPriority;
    if (greatest)
      *greatest = kGreatestPriority;
  });
}

Result cuStreamCreateWithPriority(Handle *handle, unsigned flags, int priority) {
  return call([&] {
    require(handle && flags <= kNonBlocking, "unknown flags");
    auto stream = std::make_shared<Stream>(&currentContext());
    stream->blocking = flags != kNonBlocking;
    stream->priority = std::clamp(priority, kGreatestPriority, kLeastPriority);
    *handle = stream->handle = machine().streams.add(stream);
  });
}

Result cuStreamCreate(Handle *handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, kLeastPriority);
}

Result cuStreamDestroy_v2(Handle handle) {
  return call([&] {
    if (auto capture = machine().streams.get(handle)->capture; capture && capture->origin == handle)
      endCapture(*capture);
    machine().streams.remove(handle);
  });
}

Result cuStreamGetFlags(Handle stream, unsigned *flags) {
  return call([&] { deref(flags) = streamOf(stream)->blocking ? 0 : kNonBlocking; });
}

Result cuStreamGetPriority(Handle stream, int *priority) {
  return call([&] { deref(priority) = streamOf(stream)->priority; });
}

Result cuStreamGetCtx(Handle stream, Handle *context) {
  return call([&] { deref(context) = streamOf(stream)->context->handle; });
}

Result cuStreamSynchronize(Handle stream) {
  return call([&] { finish(*streamOf(stream)); });
}

Result cuStreamQuery(Handle handle) {
  return call([&] {
    auto stream = streamOf(handle);
    if (stream->capture)
      stream->capture->invalidate(STREAM_CAPTURE_UNSUPPORTED, "a capturing stream was queried");
    poll(stream->last);
  });
}

Result cuStreamWaitEvent(Handle handle, Handle eventHandle, unsigned flags) {
  return call([&] {
    require(!flags, "the simulator has no external wait nodes", NOT_SUPPORTED);
    auto stream = streamOf(handle);
    Event &event = *machine().events.get(eventHandle);
    if (event.capture)
      return joinCapture(stream, event);
    if (stream->capture && event.work)
      stream->capture->invalidate(STREAM_CAPTURE_ISOLATION,
                                  "the event is from outside the capture");
    submit(*stream, nullptr, event.work);
  });
}

Result cuStreamAddCallback(Handle handle, void (*callback)(Handle, Result, void *), void *data,
                           unsigned flags) {
  return call([&] {
    require(callback && !flags, "the callback is null, or the flags are not zero");
    auto stream = streamOf(handle);
    if (stream->capture)
      stream->capture->invalidate(STREAM_CAPTURE_UNSUPPORTED, "a callback cannot be captured");
    complete(*submit(*stream, nullptr));
    Result status = stream->context->sticky ? stream->context->sticky->code : SUCCESS;
    submitToHost(*stream, [=] { callback(handle, status, data); });
  });
}

Result cuLaunchHostFunc(Handle handle, void (*function)(void *), void *data) {
  return call([&] {
    require(function, "the function is null");
    auto stream = streamOf(handle);
    if (!stream->capture)
      complete(*submit(*stream, nullptr));
    if (!stream->context->sticky)
      submitToHost(*stream, [=] { function(data); });
  });
}

Result cuEventCreate(Handle *handle, unsigned flags) {
  return call([&] {
    require(handle && flags < 8, "unknown flags");
    require(!(flags & kInterprocess), "the simulator has no interprocess events", NOT_SUPPORTED);
    auto event = std::make_shared<Event>(&currentContext(), !(flags & kDisableTiming));
    *handle = machine().events.add(event);
  });
}

Result cuEventDestroy_v2(Handle event) {
  return call([&] { machine().events.remove(event); });
}

Result cuEventRecord(Handle eventHandle, Handle handle) {
  return call([&] {
    auto stream = streamOf(handle);
    Event &event = *machine().events.get(eventHandle);
    require(event.context == stream->context, "the event and the stream are of different contexts",
            INVALID_HANDLE);
    event.work = submit(*stream, nullptr);
    event.capture = stream->capture;
    event.progress = stream->progress;
  });
}

Result cuEventQuery(Handle event) {
  return call([&] { poll(uncaptured(event).work); });
}

Result cuEventSynchronize(Handle handle) {
  return call([&] {
    Event &event = uncaptured(handle);
    if (event.work)
      complete(*event.work);
    event.context->checkUsable();
  });
}

/// The time that the simulation took, which says nothing about a GPU.
Result cuEventElapsedTime_v2(float *milliseconds, Handle startHandle, Handle endHandle) {
  return call([&] {
    Event &start = uncaptured(startHandle), &end = uncaptured(endHandle);
    require(start.timed && end.timed, "an event was created without timing", INVALID_HANDLE);
    require(start.work && end.work, "an event was never recorded", INVALID_HANDLE);
    require(start.work->done && end.work->done, "an event has not been waited for", NOT_READY);
    deref(milliseconds) = float(end.work->finishedAt - start.work->finishedAt);
  });
}

Result cuEventElapsedTime(float *milliseconds, Handle start, Handle end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
}
