"""What is checked and timed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import ml_dtypes
import numpy as np

from tegula.examples import add, attention, layer_norm, matmul, softmax

from . import descriptor_matmul


@dataclass(frozen=True)
class Case:
    name: str
    module: ModuleType
    """It has a function of its own name, which launches the kernel of that name plus `_kernel`."""
    dtype: type
    shapes: Callable
    """From a size to the shape of each input, and then of the output."""
    ragged: tuple
    small: tuple
    """It runs the same binary as the size that is timed, so the simulator can check that binary."""
    timed: tuple
    reference: Callable
    library: tuple[str, Callable]
    """A name, and a function of `torch` and the inputs."""
    configs: tuple[dict, ...] = ({},)

    @property
    def function_name(self):
        return self.module.__name__.rpartition(".")[2]

    @property
    def kernel_name(self):
        return f"{self.function_name}_kernel"

    def inputs(self, size):
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(shape, np.float32).astype(self.dtype) for shape in self.shapes(*size)[:-1]
        ]

    def call(self, kernel, arrays, config, module=None):
        """Runs the example's own host code, with `kernel` in place of its kernel."""
        module = module or self.module
        with _replaced(module, self.kernel_name, kernel):
            return getattr(module, self.function_name)(*arrays, **config)

    def error(self, result, expected):
        """The worst difference over what is allowed, so at most 1 is right. NaN is never right."""
        tolerance = max(4 * float(ml_dtypes.finfo(self.dtype).eps), 2e-5)
        allowed = tolerance * (np.abs(expected) + np.abs(expected).mean(axis=-1, keepdims=True))
        return float(np.nan_to_num(np.abs(result.astype(np.float64) - expected) / allowed, nan=np.inf).max())


@contextlib.contextmanager
def _replaced(module, name, value):
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


class Calling:
    """Stands for a kernel: `calling[grid](*args)` is `function(grid, *args)`."""

    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._function(grid, *args, **kwargs)


def describe(config):
    block = "x".join(map(str, np.atleast_1d(config.get("block", "default"))))
    return (
        f"{block}, {config['num_warps']} warps, {config['num_stages']} stages"
        if "num_warps" in config
        else block
    )


def _tiled(*choices):
    return tuple(
        {"block": block, "num_warps": warps, "num_stages": stages} for block, warps, stages in choices
    )


def _product(name, module, dtype, ragged, configs):
    return Case(
        name,
        module,
        dtype,
        shapes=lambda m, n, k: [(m, k), (k, n), (m, n)],
        ragged=ragged,
        small=(256, 256, 320),
        timed=(4096, 4096, 4096),
        reference=matmul.reference,
        library=("cuBLAS", lambda torch, a, b: torch.matmul(a, b)),
        configs=configs,
    )


def _attention(head_size):
    def fused(torch, *inputs):
        return torch.nn.functional.scaled_dot_product_attention(*(x[None] for x in inputs), is_causal=True)[0]

    return Case(
        f"attention-{head_size}",
        attention,
        np.float16,
        shapes=lambda heads, length: [(heads, length, head_size)] * 4,
        ragged=(2, 141),
        small=(2, 256),
        timed=(32, 4096),
        # One head at a time, since all the scores at once would take gigabytes.
        reference=lambda *inputs: np.stack(
            [attention.reference(*head) for head in zip(*inputs, strict=True)]
        ),
        library=("PyTorch", fused),
        configs=_tiled(((128, 64), 8, 3), ((64, 64), 4, 2)),
    )


def _normalise(torch, x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


_PRODUCT_TILES = _tiled(((128, 128, 32), 4, 4), ((128, 256, 64), 8, 3))
_ROWS = {"ragged": (5, 1001), "small": (4, 4096), "timed": (16384, 4096)}

CASES = {
    case.name: case
    for case in (
        Case(
            "add",
            add,
            np.float32,
            shapes=lambda n: [(n,)] * 3,
            ragged=(5003,),
            small=(8192,),
            timed=(1 << 26,),
            reference=add.reference,
            library=("PyTorch", lambda torch, x, y: x + y),
            configs=({"block": 1024}, {"block": 4096}),
        ),
        Case(
            "softmax",
            softmax,
            np.float32,
            shapes=lambda rows, cols: [(rows, cols)] * 2,
            reference=softmax.reference,
            library=("PyTorch", lambda torch, x: torch.softmax(x, -1)),
            **_ROWS,
        ),
        Case(
            "layer-norm",
            layer_norm,
            np.float16,
            shapes=lambda rows, cols: [(rows, cols), (cols,), (cols,), (rows, cols)],
            reference=layer_norm.reference,
            library=("PyTorch", _normalise),
            **_ROWS,
        ),
        _product("matmul", matmul, np.float16, (131, 77, 203), _PRODUCT_TILES),
        _product("matmul-bf16", matmul, ml_dtypes.bfloat16, (131, 77, 203), _PRODUCT_TILES[:1]),
        _product(
            "matmul-descriptors",
            descriptor_matmul,
            np.float16,
            (131, 72, 200),
            _tiled(((128, 128, 64), 4, 3), ((128, 256, 64), 8, 3)),
        ),
        _attention(64),
        _attention(128),
    )
}
