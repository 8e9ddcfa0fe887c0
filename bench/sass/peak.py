"""The launches that aim at a GPU's peak: with and without specialised warps and clusters, from sm_90 on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from examples import descriptor_attention, persistent_matmul, scaled_matmul

from .cases import Case

_Made = tuple[str, Any, tuple[int, ...], list[Any], dict[str, Any], dict[str, Any]]


def _array(*shape: int, dtype: Any = ml_dtypes.bfloat16) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def _matmuls(arch: str, blocks: int, warps: int) -> Iterator[_Made]:
    """Each block of a cluster keeps the tile that one block has alone."""
    rows, columns = 128 * blocks, 128 if arch == "sm_120" else 256
    for name, dtype in ("bf16", ml_dtypes.bfloat16), ("fp8", ml_dtypes.float8_e4m3fn):
        step = (64 if arch == "sm_120" else 128) // np.dtype(dtype).itemsize
        depth, tile = 6 * step, {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": step}
        operands = [(_array(size, depth, dtype=dtype), (size, step)) for size in (rows, columns)]
        arguments = [*operands, (_array(rows, columns), (rows, columns)), rows, columns, depth]
        options = {"num_warps": warps, "num_stages": 3}
        yield f"persistent {name}", persistent_matmul.persistent_kernel, (1,), arguments, tile, options

    step = 32 if arch == "sm_120" else 64
    depth, ends = 6 * step, np.array([rows - 16, 2 * rows - 16], np.int32)
    arguments = [_array(ends[-1], depth), _array(2, 128, depth), _array(ends[-1], 128), ends, 2, 128, depth]
    tile = {"BLOCK_M": rows, "BLOCK_N": 128, "BLOCK_K": step}
    yield (
        "grouped",
        persistent_matmul.grouped_kernel,
        (1,),
        arguments,
        tile,
        {"num_warps": warps, "num_stages": 3},
    )


def _scaled_matmuls(arch: str, blocks: int, warps: int) -> Iterator[_Made]:
    """With 256 columns, Triton compiles the specialised kernel for sm_100 to a lone `trap`."""
    rows, columns = 128 * blocks, 128
    for name in ("mxfp8", "nvfp4"):
        step = 256 if (name, arch) == ("nvfp4", "sm_100") else 128
        a, b = (
            scaled_matmul.quantise(_array(size, 6 * step, dtype=np.float32), name) for size in (rows, columns)
        )
        arguments = scaled_matmul.arguments(a, b, _array(rows, columns), (rows, columns, step), swizzle=True)
        tile = dict(zip(("A", "B", "GROUP", "SWIZZLED"), arguments[-4:], strict=True))
        tile |= {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": step}
        options = {"num_warps": warps, "num_stages": 2 if (name, arch) == ("mxfp8", "sm_120") else 3}
        yield f"persistent {name}", scaled_matmul.scaled_kernel, (1,), arguments[:-4], tile, options


def _attention(arch: str, blocks: int, warps: int) -> Iterator[_Made]:
    length, head, own, step = 512, 64 if arch == "sm_120" else 128, 128 * blocks, 64
    options, rows = {"num_warps": warps, "num_stages": 2}, np.full(length, 8, np.float32)

    def views(*heights: int) -> list[Any]:
        return [(_array(length, head), (height, head)) for height in heights]

    arguments = [*views(own, step, step, own), rows, length, 0.125]
    tile = {"HEAD": head, "OWN": own, "STEP": step}
    yield "attention", descriptor_attention.forward_kernel, (1,), arguments, tile, options
    head = 64
    arguments = [*views(step, own, own, step, own, own), _array(length, head, dtype=np.float32), rows, rows]
    tile = {"HEAD": head, "OWN": own, "STEP": step}
    yield (
        "attention backward",
        descriptor_attention.backward_kernel,
        (1,),
        [*arguments, length, 0.125],
        tile,
        options,
    )


def plainer(name: str) -> list[str]:
    """The launches to ask of Triton where it cannot compile this one. Each block has the same tile in all."""
    alone, unspecialised = name.removesuffix(" in clusters"), name.replace(" specialised", "")
    names = [unspecialised, alone, unspecialised.removesuffix(" in clusters")]
    return [each for each in dict.fromkeys(names) if each != name]


def peak_cases(arch: str) -> dict[str, Case]:
    found = {}
    for is_specialised, blocks in itertools.product((False, True), (1, 2)):
        # Triton makes two consumer groups of the four warps that it is given on Hopper, as we do.
        warps = 4 if is_specialised and arch == "sm_90" else 8
        for name, kernel, grid, arguments, tile, options in (
            *_matmuls(arch, blocks, warps),
            *_scaled_matmuls(arch, blocks, warps),
            *_attention(arch, blocks, warps),
        ):
            name = f"peak.{name}{' specialised' * is_specialised}{' in clusters' * (blocks > 1)}"
            clusters = {"num_ctas": blocks} if blocks > 1 else {}
            found[name] = Case(
                name, kernel, grid, arguments, tile | {"SPECIALIZE": is_specialised}, options | clusters
            )
    return found
