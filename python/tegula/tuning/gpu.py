"""All that tuning and timing ask of a GPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tegula import cuda, sim
from tegula.arguments.pointers import torch_uses_a_gpu
from tegula.backends.interface import Buffer
from tegula.cuda import contexts, driver, streams
from tegula.tuning import workspace

_LEAST_FLUSH_BYTES = 256 << 20
"""Clearing this much also keeps the GPU busy until the next launch is queued, so no gap is timed."""
_GRAPH_REPLAYS = 10
_MOST_CALLS_IN_A_GRAPH = 10_000


def ordinal(device: int | None) -> int:
    return cuda.get_current_device().id if device is None else device


def describe_gpu(device: int | None) -> str:
    gpu = cuda.Device(ordinal(device))
    return f"{gpu.name}, {gpu.target.architecture}, {gpu.MULTIPROCESSOR_COUNT} multiprocessors"


def is_in_use() -> bool:
    return driver.is_initialized() and not sim.is_active() and cuda.gpus.current is not None


def _torch_cuda() -> Any:
    return sys.modules["torch"].cuda if torch_uses_a_gpu() else None


def _handle(stream: int | None) -> int:
    return streams.handle_of(streams.redirection.stream) if stream is None else stream


def current_stream() -> tuple[int, int | None]:
    """The device and the stream on which a launch would now run."""
    if torch_cuda := _torch_cuda():
        return torch_cuda.current_device(), torch_cuda.current_stream().cuda_stream
    return ordinal(None), None


def launch_stream(device: int, given: int | None, buffers: Sequence[Buffer]) -> int:
    """The stream that a launch on these arrays takes. It is made to wait for the others that fill them."""
    chosen = streams.for_launch(given, buffers)
    with contexts.context_of(device), streams.between([buffer.stream for buffer in buffers], chosen):
        return chosen


def is_capturing(device: int, stream: int | None) -> bool:
    with contexts.context_of(device):
        return streams.is_capturing(_handle(stream))


def copy(destination: int, source: int, size: int, device: int, stream: int | None) -> None:
    with contexts.context_of(device):
        cuda.memcpy(destination, source, size, _handle(stream))


def finish(device: int, stream: int | None) -> None:
    cuda.Stream(_handle(stream), contexts.context_of(device)).synchronize()


class EventClock:
    def __init__(
        self, device: int, stream: int | None, flush: bool, arguments: Collection[Buffer] | None = None
    ) -> None:
        """The flush takes its memory from the framework of `arguments`, or else from PyTorch."""
        self._context, self._stream = contexts.context_of(device), _handle(stream)
        # The simulator has no cache, so a token size runs the same calls.
        size = 4096 if sim.is_active() else max(4 * self._context.device.L2_CACHE_SIZE, _LEAST_FLUSH_BYTES)
        self._evictor = None
        if flush and arguments is None and _torch_cuda():
            self._evictor = workspace.from_torch(size, f"cuda:{device}")
        elif flush:
            self._evictor = workspace.allocate(size, device, arguments or ())

    def times(self, fn: Callable[[], Any], runs: int, prepare: Callable[[], Any]) -> list[float]:
        with self._context:
            pairs = [(cuda.event(), cuda.event()) for _ in range(runs)]
            for start, end in pairs:
                prepare()
                if self._evictor is not None:
                    cuda.memset(self._evictor.address, 0, self._evictor.size, self._stream)
                start.record(self._stream)
                fn()
                end.record(self._stream)
            pairs[-1][1].synchronize()
            return [start.elapsed_time(end) for start, end in pairs]


@contextlib.contextmanager
def _captured() -> Iterator[Callable[[], object]]:
    """Yields what replays the block's work on the current stream."""
    if torch_cuda := _torch_cuda():  # Only its own capture keeps its allocator's memory for the replays.
        graph = torch_cuda.CUDAGraph()
        with torch_cuda.graph(graph):
            yield graph.replay
    else:
        with cuda.capture() as graph:
            yield lambda: graph.launch(_handle(None))


def sample_graph(fn: Callable[[], Any], rep: float, prepare: Callable[[], Any]) -> list[float]:
    """The ms per call in each of several replays of a graph that lasts about `rep` ms."""
    fn()
    clock = EventClock(*current_stream(), flush=False)
    estimate = min(clock.times(fn, 5, prepare))
    calls = max(1, min(int(rep / max(estimate, 1e-3)), _MOST_CALLS_IN_A_GRAPH))
    with _captured() as replay:
        for _ in range(calls):
            prepare()
            fn()
    _, *times = clock.times(replay, 1 + _GRAPH_REPLAYS, lambda: None)  # The first replay uploads the graph.
    return [each / calls for each in times]
