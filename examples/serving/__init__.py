"""The kernels that a language-model server runs, written as people write them for Triton.

Each entry of `PROBLEMS` takes a random generator, and whether the problem should fill a GPU.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from . import decode, experts, prefill, quantised, rotary, sampling, scaled
from .problem import BF16, FP8, Problem

PROBLEMS: dict[str, Callable[[np.random.Generator, bool], Problem]] = {
    "paged_decode_bf16": partial(decode.paged_decode, cache_dtype=BF16),
    "paged_decode_fp8": partial(decode.paged_decode, cache_dtype=FP8),
    "merge_splits": decode.merge_splits,
    "varlen_prefill": prefill.varlen_prefill,
    "norm_rope_cache": rotary.norm_rope_cache,
    **{f"w8a16_{rows}": partial(quantised.w8a16, rows=rows) for rows in (16, 128)},
    **{f"w4_gptq_{rows}": partial(quantised.w4, rows=rows, packed_axis=0) for rows in (16, 128)},
    **{f"w4_awq_{rows}": partial(quantised.w4, rows=rows, packed_axis=1) for rows in (16, 128)},
    "gemv8": quantised.gemv8,
    "sample": sampling.sample,
    "fused_moe": experts.fused_moe,
    **{f"fp8_block_{rows}": partial(scaled.fp8_block, rows=rows) for rows in (16, 64)},
    "mxfp8": scaled.mxfp8,
    **{f"mxfp4_{rows}": partial(scaled.w4_scaled, rows=rows, name="mxfp4") for rows in (16, 128)},
    "nvfp4_16": partial(scaled.w4_scaled, rows=16, name="nvfp4"),
}
