"""Uses each part of `tegula.cuda` once, to show that a real driver agrees with the simulated one."""

import numpy as np

from tegula import cuda

_VALUES = np.arange(60, dtype=np.int32).reshape(6, 10)


def strided_copies():
    device, expected = cuda.to_device(_VALUES), _VALUES.copy()
    for array in (device, expected):
        array[::2, 3:] = array[::-2, :7]
        array[1, ::3] = -1
    return np.array_equal(device.T[::-3].copy_to_host(), expected.T[::-3])


def streams_events_and_callbacks():
    first, second, done = cuda.stream(non_blocking=True), cuda.stream(non_blocking=True), cuda.event()
    source, result, seen = cuda.pinned_array_like(_VALUES), cuda.pinned_array_like(_VALUES), []
    source[...] = _VALUES
    device = cuda.to_device(source, first)
    done.record(first)
    done.wait(second)
    device.copy_to_host(result, second)
    second.add_callback(
        lambda stream, status, arg: seen.append(status == 0 and np.array_equal(result, arg)), source
    )
    second.synchronize()
    return seen == [True]


def mapped_and_managed_memory():
    device, registered = cuda.to_device(_VALUES.T.copy()), np.zeros_like(_VALUES)
    arrays = [cuda.mapped_array_like(_VALUES), cuda.managed_array_like(_VALUES)]
    with cuda.mapped(registered) as view:
        for destination in (*map(cuda.as_cuda_array, arrays), view):
            destination.copy_to_device(device.T)
    return all(np.array_equal(array, _VALUES) for array in (*arrays, registered))


def graphs():
    device, stream = cuda.to_device(_VALUES), cuda.stream()
    with cuda.capture(stream) as graph:
        device[1:].copy_to_device(device[:-1], stream)
    for _ in range(2):
        graph.launch()
    return np.array_equal(device.copy_to_host()[2:], _VALUES[:-2])


CHECKS = strided_copies, streams_events_and_callbacks, mapped_and_managed_memory, graphs
