"""Holds a derived gradient against finite differences of the forward kernel, in fp64."""

import contextlib

import numpy as np

import tegula

STEP = 1e-6


@contextlib.contextmanager
def on_target(target):
    before, tegula.settings.target = tegula.settings.target, target
    try:
        yield
    finally:
        tegula.settings.target = before


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def check_gradient(
    kernel, grid, written=("out",), scratch=(), tolerance=2e-6, seed=0, grad=None, **arguments
):
    """Checks the gradient of each fp64 array along a random direction, and returns the gradients.

    The forward kernel runs on the interpreter, and the derived one on the present target. An array in
    `written` that starts as NaN is only an output. Those in `scratch` get no gradient.
    """
    rng = np.random.default_rng(seed)
    floats = {name: each for name, each in arguments.items() if _is_float(each) and name not in scratch}
    weights = {name: rng.standard_normal(floats[name].shape) for name in written}

    def loss(**changed):
        copies = {
            name: x.copy() if isinstance(x, np.ndarray) else x for name, x in (arguments | changed).items()
        }
        with on_target("interpret"):
            kernel[grid](**copies)
        return np.concatenate([(copies[name] * weights[name]).ravel() for name in written])

    before = {name: each.copy() for name, each in arguments.items() if isinstance(each, np.ndarray)}
    starts = {name: weights.get(name, rng.standard_normal(each.shape)) for name, each in floats.items()}
    grads = {name: start.copy() for name, start in starts.items()}
    (grad or tegula.grad(kernel))[grid](**arguments, grads=grads)
    for name, each in before.items():
        np.testing.assert_array_equal(arguments[name], each, f"the gradient changed `{name}`")

    found = {}
    for name, x in floats.items():
        if name in written and np.isnan(x).all():
            np.testing.assert_array_equal(grads[name], weights[name], f"the gradient of `{name}` was changed")
            continue
        found[name] = gradient = grads[name] if name in written else grads[name] - starts[name]
        assert np.isfinite(gradient).all(), f"the gradient of `{name}` is {gradient}"

    def mismatch(names):
        directions = {name: rng.standard_normal(floats[name].shape) for name in names}
        ahead, behind = (
            loss(**{k: floats[k] + step * x for k, x in directions.items()}) for step in (STEP, -STEP)
        )
        expected = np.nansum(ahead - behind) / (2 * STEP)
        terms = np.concatenate([(found[name] * x).ravel() for name, x in directions.items()])
        is_close = abs(terms.sum() - expected) <= tolerance * (1 + np.linalg.norm(terms))
        return "" if is_close else f"along {names} it is {terms.sum()}, not {expected}. "

    assert not (problem := mismatch(list(found))), problem + "".join(mismatch([name]) for name in found)
    return found
