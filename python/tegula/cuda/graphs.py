"""CUDA graphs, made by capturing a stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tegula.cuda import driver, streams
from tegula.cuda.contexts import Context, defer_cleanup
from tegula.errors import CudaError


class Graph:
    """Captured work, which one call replays. It keeps the arrays of its launches and copies alive."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._executable: int | None = None
        self._kept: list[object] = []

    def _instantiate(self, captured: object) -> None:
        executable = self._executable = int(driver.call("cuGraphInstantiate", captured, 0))
        self._context.own(self, lambda: driver.call("cuGraphExecDestroy", executable))

    def launch(self, stream: streams.StreamLike = 0) -> None:
        if self._executable is None:
            raise CudaError("the graph cannot be launched: its capture has failed, or has not ended")
        with self._context:
            driver.call("cuGraphLaunch", self._executable, streams.handle_of(stream))


@contextlib.contextmanager
def capture(stream: streams.StreamLike = None) -> Iterator[Graph]:
    """Records what the block puts in `stream`, or in a new one, and runs none of it.

    This thread's kernel launches go to that stream, as with `Stream.as_current`.
    """
    if stream is None:
        stream = streams.stream(non_blocking=True)
    elif not isinstance(stream, streams.Stream):
        stream = streams.external_stream(stream)
    graph = Graph(stream.context)
    mode = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with defer_cleanup(), stream.context, stream.as_current():
        driver.call("cuStreamBeginCapture", stream.handle, mode)
        outer, streams.redirection.kept = streams.redirection.kept, graph._kept
        try:
            yield graph
        finally:
            streams.redirection.kept = outer
            result, captured = driver.api().cuStreamEndCapture(stream.handle)
            if not result:
                stream.context.release_later(lambda: driver.call("cuGraphDestroy", captured))
        driver.check("cuStreamEndCapture", result)
        graph._instantiate(captured)


def keep_for_replay(*used: object) -> None:
    if streams.redirection.kept is not None:
        streams.redirection.kept.extend(used)
