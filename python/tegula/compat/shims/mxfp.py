"""`triton.tools.mxfp`: PyTorch tensors of the E2M1 values and E8M0 scales of OCP's microscaling formats."""

from __future__ import annotations

import math
from typing import Any

import torch

from tegula.errors import ArgumentError

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""Of E2M1, by the three bits under its sign."""
_BIAS, _NAN_SCALE = 127, 255


class _Codes:
    """One code in each byte of `data`."""

    def __init__(self, data: Any = None, size: Any = None, device: Any = None) -> None:
        self.device = device if data is None else data.device
        if data is not None:
            self.data = self._from_float(data)
        elif size is None:
            raise ValueError(f"{type(self).__name__} needs `data` or `size`")
        else:
            self.size = size if isinstance(size, tuple) else (size,)

    def _from_float(self, values: Any) -> Any:
        raise NotImplementedError

    def _draw(self, low: int, high: int) -> Any:
        self.data = torch.randint(low, high + 1, self.size, dtype=torch.uint8, device=self.device)
        return self


def _only_fp32(dtype: Any) -> None:
    if dtype != torch.float32:
        raise ArgumentError(f"microscaled tensors convert to torch.float32, not to {dtype}")


class MXFP4Tensor(_Codes):
    def random(self) -> Any:
        return self._draw(0, 15)

    def to(self, dtype: Any) -> Any:
        _only_fp32(dtype)
        table = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=self.data.device)
        return table[self.data.long() & 15]

    def _from_float(self, values: Any) -> Any:
        """To the nearest, ties to even. The format has no infinity or NaN, so those become its largest."""
        table = torch.tensor(_MAGNITUDES, device=values.device)
        halfway, size = (
            (table[1:] + table[:-1]) / 2,
            values.float().abs().nan_to_num(_MAGNITUDES[-1]).contiguous(),
        )
        down, up = (torch.bucketize(size, halfway, right=right) for right in (False, True))
        return (torch.where(down % 2 == 0, down, up) + 8 * values.signbit()).to(torch.uint8)

    def to_packed_tensor(self, dim: int) -> Any:
        """Two neighbours along `dim` in each byte, the first in the low half."""
        codes = self.data.movedim(dim, -1)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        return (codes[..., 0::2] | codes[..., 1::2] << 4).movedim(-1, dim).contiguous()

    def unpack_packed_tensor(self, packed_tensor: Any, dim: int, original_shape: Any) -> Any:
        packed = packed_tensor.movedim(dim, -1)
        codes = torch.stack((packed & 15, packed >> 4 & 15), -1).flatten(-2)[..., : original_shape[dim]]
        return codes.movedim(-1, dim).to(torch.uint8).contiguous()


def fp8e8m0_to_float32(scale: Any) -> Any:
    return scale.view(torch.float8_e8m0fnu).float()


class MXScaleTensor(_Codes):
    def random(self, low: float | None = None, high: float | None = None) -> Any:
        def code(bound: float | None, default: int) -> int:
            return default if bound is None else min(max(int(math.log2(bound)) + _BIAS, 0), _NAN_SCALE - 1)

        return self._draw(code(low, 0), code(high, _NAN_SCALE - 1))

    def to(self, dtype: Any) -> Any:
        _only_fp32(dtype)
        return fp8e8m0_to_float32(self.data)

    def _from_float(self, values: Any) -> Any:
        """Rounds down to a power of two. All but finite positive numbers become NaN."""
        codes = (torch.frexp(values.float()).exponent - 1 + _BIAS).clamp(0, _NAN_SCALE - 1)
        return torch.where(values.isfinite() & (values > 0), codes, _NAN_SCALE).to(torch.uint8)
