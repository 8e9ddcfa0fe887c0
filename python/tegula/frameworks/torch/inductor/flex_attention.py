"""Lowers `flex_attention` on host tensors to the templates that PyTorch keeps for GPUs."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.lowering import lowerings
from torch._inductor.template_heuristics.triton import FlexBwDConfig, FlexConfig, FlexDecodeConfig
from torch._inductor.virtualized import V

from tegula.frameworks.torch.inductor import tiles
from tegula.frameworks.torch_patches import used_results, variant_of
from tegula.targets import forces_gpu

_attention = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
_usual_forward = lowerings[torch.ops.higher_order.flex_attention]
_usual_backward = lowerings[torch.ops.higher_order.flex_attention_backward]

# (rows, keys). Without max-autotune, the first is taken. Fitted to `python -m bench.flex_attention`.
_CPU_TILES = (128, 128), (128, 64), (64, 64)
_CPU_DECODING_KEYS = 128, 64
_MOST_DECODED_ROWS = 64
_FEWEST_KEYS_IN_A_SPLIT = 256


class _Tiles(InductorChoices):
    """For one call. A tile must divide the blocks of its mask."""

    def __init__(self, query: Any, key: Any, block_mask: Sequence[Any]) -> None:
        *_, rows, keys, _ = block_mask
        self.mask_block = [V.graph.sizevars.guard_int(size) for size in (rows, keys)]
        self._lengths = [tiles.hint(each.get_size()[2]) for each in (query, key)]
        self._fewest = [1 if tiles.is_static(query.get_size()[2]) and not forces_gpu() else 16, 16]

    def _fitted(self, most: int, axis: int) -> int:
        enough = max(tiles.power_of_two_from(self._lengths[axis]), self._fewest[axis])
        return _largest_divisor(self.mask_block[axis], min(most, enough))

    def _candidates(self, head_dim: int, dtype: torch.dtype) -> list[tuple[int, int]]:
        side = 64 if head_dim * dtype.itemsize <= 256 else 32  # So that shared memory suffices.
        return _tried([(side, side)] if forces_gpu() else _CPU_TILES)

    def get_flex_attention_fwd_configs(self, head_dim: int, dtype: torch.dtype, *_: Any) -> list[Any]:
        sizes = self._candidates(head_dim, dtype)
        fitted = dict.fromkeys((self._fitted(rows, 0), self._fitted(keys, 1)) for rows, keys in sizes)
        return [FlexConfig(*tile, num_stages=2, num_warps=4) for tile in fitted]

    def get_flex_attention_bwd_configs(self, head_dim: int, dtype: torch.dtype, *_: Any) -> list[Any]:
        """A program holds a square of keys or of rows, and each side must divide the other."""
        common, longest = math.gcd(*self.mask_block), tiles.power_of_two_from(max(*self._lengths, 16))
        sizes = self._candidates(head_dim, dtype)
        sides = dict.fromkeys(_largest_divisor(common, min(keys, longest)) for _, keys in sizes)
        return [FlexBwDConfig(side, side, side, side, num_stages=2, num_warps=4) for side in sides]

    def get_flex_decode_configs(self, head_dim: int, dtype: torch.dtype, *_: Any) -> list[Any]:
        sizes = [self._candidates(head_dim, dtype)[0][1]] if forces_gpu() else _tried(_CPU_DECODING_KEYS)
        fitted = dict.fromkeys(self._fitted(keys, 1) for keys in sizes)
        return [FlexDecodeConfig(keys, num_stages=2, num_warps=4) for keys in fitted]


def _tried(candidates: Sequence[Any]) -> list[Any]:
    return list(candidates if config.max_autotune else candidates[:1])


def _largest_divisor(number: int, most: int) -> int:
    return next(size for size in range(most, 0, -1) if number % size == 0)


def _split_count(batches: Any, heads: Any, keys: Any) -> int:
    """Into how many parts decoding cuts the keys, so that every thread has work."""
    wanted = -(-tiles.thread_count() // max(int(batches * heads), 1))
    return max(1, min(wanted, tiles.hint(keys) // _FEWEST_KEYS_IN_A_SPLIT))


def _decoded_rows(query: Any, key: Any) -> int:
    """The heads that share their keys go in one tile."""
    (_, heads, rows, _), shared = query.get_size(), key.get_size()[1]
    count = tiles.power_of_two_from(tiles.hint(rows) * tiles.hint(heads // shared))
    return max(count, 16) if forces_gpu() else count


def _suits_decoding(query: Any, key: Any, mask_rows: int) -> bool:
    """That template needs more kernels after it, which a CPU repays only by sharing or splitting keys."""
    (batches, heads, *_), (_, shared, keys, _) = (map(tiles.hint, each.get_size()) for each in (query, key))
    rows, is_repaid = _decoded_rows(query, key), heads > shared or _split_count(batches, shared, keys) > 1
    return rows <= _MOST_DECODED_ROWS and mask_rows % rows == 0 and (is_repaid or forces_gpu())


def _decode(query: Any, key: Any, value: Any, mask: Any, scale: Any, options: Any, *rest: Any) -> Any:
    options = {"BLOCK_M": _decoded_rows(query, key), **options}
    return _decode_anywhere(query, key, value, mask, scale, options, *rest)


_decode_anywhere = variant_of(_attention.create_flex_decoding_kernel, get_split_k=_split_count)
# Triton's dots need heads of 16 elements or more, and ours do not.
_forward_anywhere = variant_of(
    _usual_forward.__wrapped__, {"cpu": "no device", 16: 1}, create_flex_decoding_kernel=_decode
)


def _with_whole_heads(options: Mapping[str, Any], query: Any, value: Any) -> dict[str, Any]:
    """A CPU gains nothing from padding a head to a power of two."""
    if forces_gpu():
        return dict(options)
    depth, width = (V.graph.sizevars.guard_int(each.get_size()[-1]) for each in (query, value))
    return {"QK_HEAD_DIM_ROUNDED": depth, "V_HEAD_DIM_ROUNDED": width, "SAFE_HEAD_DIM": True, **options}


def forward(
    query: Any, key: Any, value: Any, score: Any, mask: Any, scale: Any, options: Any, *captured: Any
) -> Any:
    if not tiles.is_on_host(query):
        return _usual_forward(query, key, value, score, mask, scale, options, *captured)
    choices, options = _Tiles(query, key, mask), _with_whole_heads(options, query, value)
    options["OUTPUT_LOGSUMEXP"] = 1 in used_results()
    if options.get("BACKEND") != "TRITON_DECODE" and not _suits_decoding(query, key, choices.mask_block[0]):
        options["FORCE_USE_FLEX_ATTENTION"] = True
    with V.set_choices_handler(choices):
        return _forward_anywhere(query, key, value, score, mask, scale, options, *captured)


def backward(query: Any, key: Any, value: Any, *rest: Any) -> Any:
    if not tiles.is_on_host(query):
        return _usual_backward(query, key, value, *rest)
    *others, mask, scale, options, score_captured, mask_captured = rest
    options = _with_whole_heads(options, query, value)
    with V.set_choices_handler(_Tiles(query, key, mask)):
        return _usual_backward(
            query, key, value, *others, mask, scale, options, score_captured, mask_captured
        )
