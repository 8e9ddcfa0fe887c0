"""Derived gradients of `tegula.ops` on the CPU, beside its hand-written backward passes.

Both sides allocate their gradients, and the derived one zeroes what it must. The hand-written one also gets
what the forward pass saved, which the derived one computes again. Name some to run only those:

    python -m bench.gradients softmax attention
"""

import sys

import numpy as np

import tegula
from bench.harness import compare, give_peers_their_best, print_machine
from tegula.ops.arrays import empty
from tegula.ops.kernels import activations, attention, cross_entropy, matmul, norms, softmax
from tegula.runtime.interception import interceptor

ROWS, WIDTH, CLASSES = 2048, 4096, 32000
MATRIX = ROWS, WIDTH
TARGETS = np.arange(512) * 61

# name: (the op, the shapes of its arrays, its other arguments)
CASES = {
    "softmax": (softmax.SOFTMAX, [MATRIX], [-1]),
    "layer_norm": (norms.LAYER_NORM, [MATRIX, (WIDTH,), (WIDTH,)], [1e-5]),
    "rms_norm": (norms.RMS_NORM, [MATRIX, (WIDTH,)], [None, 1e-6]),
    "swiglu": (activations.SWIGLU, [MATRIX, MATRIX], []),
    "gelu": (activations.GELU, [MATRIX, (WIDTH,)], ["none"]),
    "cross_entropy": (cross_entropy.CROSS_ENTROPY, [(len(TARGETS), CLASSES)], [TARGETS, -100, "none", 0.0]),
    "matmul": (matmul.MATMUL, [(1024, 768), (768, 3072)], [None, "none", True]),
    "attention": (attention.ATTENTION, [(1, 12, 1024, 64)] * 3, [True, None]),
}


def _random(rng, shape):
    array = empty(np.empty(0, np.float32), shape)
    array[...] = rng.standard_normal(shape, np.float32)
    return array


def passes(name):
    """The derived one and the hand-written one. Each returns the gradients."""
    op, shapes, others = CASES[name]
    rng, launches = np.random.default_rng(0), []
    arrays = [_random(rng, shape) for shape in shapes]
    inputs = *arrays, *others
    outputs = op.forward(*inputs)
    incoming, wanted, kept = (
        _random(rng, outputs[0].shape),
        op.differentiable[: len(arrays)],
        op.kept(inputs, outputs),
    )

    token = interceptor.set(
        lambda kernel, grid, *args, **kwargs: launches.append((kernel, grid, args, kwargs))
    )
    out = op.forward(*inputs)[0]
    interceptor.reset(token)
    ((kernel, grid, args, options),) = launches
    named = {
        x.ctypes.data: name
        for name, x in zip(kernel.arg_names, args, strict=False)
        if isinstance(x, np.ndarray)
    }
    backward = tegula.grad(kernel, accumulate=False)

    def derived():
        gradients = list(map(empty, arrays))
        pairs = zip([*arrays, out], [*gradients, incoming], strict=True)
        backward[grid](
            *args, **options, grads={named[array.ctypes.data]: gradient for array, gradient in pairs}
        )
        return gradients

    return derived, lambda: list(op.pull_back(op.backward, kept, [incoming], wanted).values())[: len(arrays)]


def time_case(name, rounds=5):
    derived, by_hand = passes(name)
    for ours, theirs in zip(derived(), by_hand(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    label = f"{name} {'x'.join(map(str, CASES[name][1][0]))}"
    return compare(label, derived, {"by hand": by_hand}, rounds=rounds)


if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    for chosen in sys.argv[1:] or CASES:
        time_case(chosen)
