"""What Inductor writes for one layer of a few models, forward and backward.

The tensors are on the host, so the graphs are decomposed as for a CPU. The kernels, their blocks and their
options come from Inductor's Triton code generator, which is told that the device is an H100.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import triton
from torch._inductor import config, select_algorithm
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties

from ..absent_gpu import GPUS
from ..launches import Launch, describe


def _clear_indices(*args: Any, **kwargs: Any) -> None:
    """In place of a kernel. PyTorch's own operators would follow the indices that it leaves unwritten."""
    for each in args:
        if isinstance(each, torch.Tensor) and not each.is_floating_point():
            each.numpy().fill(0)


def _intercept(record: Callable[[Launch], None]) -> None:
    def take(_: Any, name: str, source: str, device_str: str = "") -> Any:
        tuner = getattr(PyCodeCache.load(source), name)
        meta = tuner._create_compile_meta(first := tuner.configs[0])
        options = tuner._create_compile_options(first, meta)
        options = {
            key: value for key, value in options.items() if "consumer" not in key and "spec" not in key
        }
        aligned = [path[0] for path, facts in meta["configs"][0].items() if ["tt.divisibility", 16] in facts]
        short = name.replace("triton_", "").replace("_fused", "")
        short = short if len(short) < 50 else f"{short[:40]}_{short.rpartition('_')[2]}"
        given = meta["constants"] | options
        facts = {"aligned": aligned, "mutated": list(tuner.mutated_arg_names)}
        record(describe(short, tuner.fn, (), given, signature=meta["signature"], **facts))
        return SimpleNamespace(run=_clear_indices)

    h100 = DeviceProperties("cuda", 0, GPUS["sm_90"].multiprocessors, 90, 9, 65536, 2048, 1024, 32)
    DeviceProperties.create = lambda device: h100
    AsyncCompile.triton = take
    # Inductor only asks whether there is one.
    triton.backends.backends["cpu"] = SimpleNamespace(
        compiler=SimpleNamespace(supports_target=lambda _: False)
    )
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    for product in ("mm", "addmm", "bmm"):  # Their results are never looked at.
        setattr(select_algorithm.extern_kernels, product, lambda *args, **kwargs: None)
    config.cpu_backend, config.compile_threads, config.force_disable_caches = "triton", 1, True


def _train(kind: type, sizes: Any, dtype: torch.dtype, **inputs: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        torch.compile(kind(sizes).to(dtype).train())(**inputs).loss.backward()


def workloads(record: Callable[[Launch], None]) -> dict[str, Callable[[], None]]:
    _intercept(record)
    tokens = torch.zeros(4, 256, dtype=torch.int64)
    text = {"input_ids": tokens, "labels": tokens.clone()}
    shared = {"num_hidden_layers": 1, "attn_implementation": "eager"}
    llama = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=2048,
        intermediate_size=2816,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
        **shared,
    )
    bert = transformers.BertConfig(vocab_size=7630, **shared)
    resnet = transformers.ResNetConfig(
        hidden_sizes=[64, 128], depths=[1, 1], layer_type="basic", num_labels=10
    )
    images = {"pixel_values": torch.zeros(8, 3, 112, 112), "labels": torch.zeros(8, dtype=torch.int64)}
    return {
        "llama": partial(_train, transformers.LlamaForCausalLM, llama, torch.bfloat16, **text),
        "bert": partial(_train, transformers.BertForMaskedLM, bert, torch.float16, **text),
        "resnet": partial(_train, transformers.ResNetForImageClassification, resnet, torch.float32, **images),
    }
