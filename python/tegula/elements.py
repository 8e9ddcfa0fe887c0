"""Every type that an element of a tile or an array can have, with its name in each world that we speak to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_DLPACK_INT, _DLPACK_UINT, _DLPACK_FLOAT = 0, 1, 2


class Element(NamedTuple):
    signature: str
    """As a kernel's signature spells it."""
    language: str
    """Its name under `tl`."""
    array: str
    """Its name in NumPy (or ml_dtypes), PyTorch and JAX."""
    mlir: str
    """MLIR's integers have no sign."""
    ptx: str
    dlpack_code: int
    bits: int
    mantissa_bits: int = 0
    """Of a float, without the hidden one."""
    exponent_bias: int = 0

    @property
    def size(self) -> int:
        """The bytes that it takes in memory."""
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_added_to_numpy(self) -> bool:
        return self.is_float and self.dlpack_code != _DLPACK_FLOAT

    @property
    def numpy(self) -> np.dtype:
        if not self.is_added_to_numpy:
            return np.dtype(self.array)
        import ml_dtypes  # It takes longer to import than MLIR does.

        return np.dtype(getattr(ml_dtypes, self.array))


_WIDTHS = 8, 16, 32, 64
ELEMENTS = (
    Element("u1", "int1", "bool", "i1", "pred", 6, 1),
    *(Element(f"i{n}", f"int{n}", f"int{n}", f"i{n}", f"s{n}", _DLPACK_INT, n) for n in _WIDTHS),
    *(Element(f"u{n}", f"uint{n}", f"uint{n}", f"i{n}", f"u{n}", _DLPACK_UINT, n) for n in _WIDTHS),
    Element("fp8e4nv", "float8e4nv", "float8_e4m3fn", "f8E4M3FN", "e4m3", 10, 8, 3, 7),
    Element("fp8e5", "float8e5", "float8_e5m2", "f8E5M2", "e5m2", 12, 8, 2, 15),
    Element("fp16", "float16", "float16", "f16", "f16", _DLPACK_FLOAT, 16, 10, 15),
    Element("bf16", "bfloat16", "bfloat16", "bf16", "bf16", 4, 16, 7, 127),
    Element("fp32", "float32", "float32", "f32", "f32", _DLPACK_FLOAT, 32, 23, 127),
    Element("fp64", "float64", "float64", "f64", "f64", _DLPACK_FLOAT, 64, 52, 1023),
)

BY_SIGNATURE = {each.signature: each for each in ELEMENTS}
STORED_AS_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2")
"""Kernels have no arithmetic on MX scales and on pairs of fp4, and see arrays of them as uint8."""
BY_ARRAY_NAME = {each.array: each for each in ELEMENTS} | dict.fromkeys(STORED_AS_BYTES, BY_SIGNATURE["u8"])
ADDED_TO_NUMPY = {each.array: each for each in ELEMENTS if each.is_added_to_numpy}
BY_MLIR_NAME = {each.mlir: each for each in reversed(ELEMENTS)}
"""Integers are the signed ones."""
