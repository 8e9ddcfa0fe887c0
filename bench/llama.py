"""SmolLM2-135M on `examples.llama`, beside eager PyTorch, the memory's bandwidth and llama.cpp.

python -m bench.llama [--llama-bench PATH] [--bits 16 8 4]

It downloads the model. llama.cpp is timed only if its `llama-bench` is given, which needs the `gguf` package.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tegula
import tegula.language as tl
from bench.harness import give_peers_their_best, print_machine, seconds
from examples import llama

PROMPTS = ["The quick brown fox", "In 1969, the first people", "def fibonacci(n):"]
TOKENS = 64
GGUF_TYPES = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}


@tegula.jit
def read_kernel(words, out, STREAMS: tl.constexpr, LENGTH: tl.constexpr):
    rows = tl.program_id(0) * STREAMS + tl.arange(0, STREAMS)
    tl.store(out + rows, tl.sum(tl.load(words + rows[:, None] * LENGTH + tl.arange(0, LENGTH)), 1))


def bandwidth(words):
    """Bytes a second, by the fastest of a few ways to read `words`."""
    length, tensor = 16384, torch.from_numpy(words.view(np.float32))
    out = np.empty(len(words) // length, np.int32)
    reads = [lambda n=n: read_kernel[(len(out) // n,)](words, out, n, length) for n in (1, 4, 8)]
    return words.nbytes / min(seconds(read, 0.03) for read in [*reads, tensor.sum])


@torch.no_grad()
def compare_tokens(ours, eager, prompts):
    """`transformers` scores our text. A tie is a token within two steps of bf16 of its best logit."""
    same = ties = 0
    losses = []
    for prompt in prompts:
        tokens = torch.tensor(list(ours.generate(prompt, TOKENS)))
        logits = eager(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1].float()
        best, picked = logits.max(1).values, logits.gather(1, tokens[:, None])[:, 0]
        is_same = logits.argmax(1) == tokens
        same += int(is_same.sum())
        ties += int((~is_same & (best - picked <= 2 * 2 ** (best.abs().log2().floor() - 7))).sum())
        losses.append(float((best - picked).max()))
    others = len(prompts) * TOKENS - same - ties
    print(f"{ours.bits:2} bits: {same} tokens as in transformers, {ties} ties, {others} others", end="")
    print(f" (at most {max(losses):.2f} below its best logit)", flush=True)
    assert ours.bits < 16 or not others, "the greedy tokens differ"


def token_seconds(tokens):
    """The median time between tokens, which leaves the prompt out."""
    return float(np.median(np.diff([time.perf_counter() for _ in tokens])))


@torch.no_grad()
def eager_tokens(model, prompt, count):
    """Without `generate`, whose own work for each token would count against PyTorch."""
    tokens, cache = torch.tensor([prompt]), None
    for _ in range(count):
        result = model(tokens, cache=cache, logits_to_keep=1)
        tokens, cache = result.logits.argmax(-1), result.cache
        yield tokens


def write_gguf(model, kind, path):
    """For timing only: there is no tokeniser, and the rows of Q and K keep the order of `transformers`."""
    import gguf

    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        name, values = names.get_name(name, try_suffixes=[".weight"]), parameter.detach().float().numpy()
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(program, path):
    options = {"-m": path, "-p": 0, "-n": TOKENS, "-r": 2, "-t": torch.get_num_threads(), "-o": "json"}
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return 1 / max(result["samples_ts"])


def run(widths=(16, 8, 4), llama_bench=None, rounds=3):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.MODEL)
    prompts = [tokenizer(text).input_ids for text in PROMPTS]
    eager = transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.bfloat16)
    wide = transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32)
    models = [llama.Llama(eager, bits) for bits in widths]
    for model in models:
        compare_tokens(model, eager, prompts)

    peers = {"bf16": eager, "fp32": wide}
    theirs, name = min(
        (token_seconds(eager_tokens(peer, prompts[0], 12)), name) for name, peer in peers.items()
    )
    print(f"eager PyTorch: {1 / theirs:.1f} tokens a second, in {name}, its faster type")
    words = llama.aligned(torch.rand(1 << 26)).view(np.int32)
    for model in models:
        turns = [(token_seconds(model.generate(prompts[0], TOKENS)), bandwidth(words)) for _ in range(rounds)]
        ours, limit = map(statistics.median, zip(*turns, strict=True))
        size = model.weight_bytes()
        share = statistics.median(size / each / rate for each, rate in turns)
        line = f"{model.bits:2} bits, {size / 1e6:3.0f} MB: {1 / ours:5.1f} tokens a second, "
        line += f"{theirs / ours:4.1f}x eager, {share:.0%} of {limit / 1e9:.1f} GB/s"
        if llama_bench:
            with tempfile.TemporaryDirectory() as folder:
                write_gguf(eager, kind := GGUF_TYPES[model.bits], path := Path(folder) / "model.gguf")
                peer = llama_cpp_seconds(llama_bench, path)
            line += f", {peer / ours:.2f}x llama.cpp's {1 / peer:.1f} in {kind}"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--llama-bench", metavar="PATH")
    options = parser.parse_args()
    give_peers_their_best()
    print_machine()
    run(options.bits, options.llama_bench)
