// Graphs, made by stream capture.

#include "Machine.h"

using namespace tegula::sim::driver;

extern "C" {

Result cuThreadExchangeStreamCaptureMode(CaptureMode *mode) {
  return call([&] {
    require(unsigned(deref(mode)) <= unsigned(CaptureMode::Relaxed), "unknown capture mode");
    std::swap(*mode, thisThread().captureMode);
  });
}

Result cuStreamBeginCapture_v2(Handle handle, CaptureMode mode) {
  return call([&] {
    auto stream = streamOf(handle);
    require(unsigned(mode) <= unsigned(CaptureMode::Relaxed), "unknown capture mode");
    require(stream->handle != kLegacyStream, "the legacy stream cannot be captured",
            STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, "the stream is already capturing", ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>(Graph{}, mode, std::this_thread::get_id(),
                                                stream->handle, std::vector{stream});
    stream->lastTraffic.reset();
    machine().captures.push_back(stream->capture);
  });
}

Result cuStreamIsCapturing(Handle handle, int *status) {
  return call([&] {
    auto stream = streamOf(handle);
    deref(status) = !stream->capture ? 0 : stream->capture->invalidated ? 2 : 1;
  });
}

Result cuStreamEndCapture(Handle handle, Handle *graph) {
  return call([&] {
    deref(graph) = 0;
    auto stream = streamOf(handle);
    auto capture = stream->capture;
    require(bool(capture), "the stream is not capturing", ILLEGAL_STATE);
    if (capture->origin != stream->handle)
      capture->invalidate(STREAM_CAPTURE_UNMATCHED, "the capture began in another stream");
    require(capture->mode == CaptureMode::Relaxed || capture->thread == std::this_thread::get_id(),
            "the capture began in another thread", STREAM_CAPTURE_WRONG_THREAD);
    bool joined = true;
    for (auto &other : capture->streams)
      joined &= stream->progress[other->handle] == other->progress[other->handle];
    endCapture(*capture);
    Graph captured = std::move(capture->graph);
    require(!capture->invalidated, "an earlier call broke the capture", STREAM_CAPTURE_INVALIDATED);
    require(joined, "the first stream never waited for another's work", STREAM_CAPTURE_UNJOINED);
    *graph = machine().graphs.add(std::make_shared<Graph>(std::move(captured)));
  });
}

/// Only counts them: the simulator has no calls that take a node.
Result cuGraphGetNodes(Handle graph, Handle *nodes, size_t *count) {
  return call([&] {
    size_t size = machine().graphs.get(graph)->nodes.size();
    for (size_t i = 0; nodes && i < deref(count); ++i)
      nodes[i] = i < size ? newHandle() : 0;
    deref(count) = nodes ? std::min(size, *count) : size;
  });
}

Result cuGraphDestroy(Handle graph) {
  return call([&] { machine().graphs.remove(graph); });
}

Result cuGraphInstantiateWithFlags(Handle *executable, Handle graph, unsigned long long) {
  return call([&] {
    currentContext();
    deref(executable) = machine().executableGraphs.add(machine().graphs.get(graph));
  });
}

Result cuGraphExecDestroy(Handle executable) {
  return call([&] { machine().executableGraphs.remove(executable); });
}

Result cuGraphLaunch(Handle executable, Handle handle) {
  return call([&] {
    auto graph = machine().executableGraphs.get(executable);
    auto stream = streamOf(handle);
    if (stream->capture)
      stream->capture->invalidate(STREAM_CAPTURE_UNSUPPORTED, "a graph launch cannot be captured");
    for (const Graph::Node &node : graph->nodes) {
      if (node.onHost)
        submitToHost(*stream, node.action);
      else // The graph's own memory must outlive the replay.
        submit(*stream, [graph, &node] { node.action(); });
    }
  });
}
}
