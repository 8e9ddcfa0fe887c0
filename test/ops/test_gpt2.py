"""The GPT-2 example, with a tiny random model."""

import copy

import pytest
import torch


@pytest.mark.slow
def test_it_generates_and_trains_as_eager_does():
    import transformers

    from examples import gpt2

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        **sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, initializer_range=0.2
    )
    eager = transformers.GPT2LMHeadModel(config).eval()
    ours = copy.deepcopy(eager)
    misaligned = torch.frombuffer(bytearray(1 + 4 * 64), dtype=torch.float32, offset=1)
    ours.transformer.ln_f.weight.data = misaligned.fill_(1)
    gpt2.use_tegula(ours)
    tokens = torch.randint(1, 128, (2, 16))
    assert torch.equal(gpt2.greedy(ours, tokens, 6), gpt2.greedy(eager, tokens, 6))
    with pytest.raises(ValueError, match="padded"):
        ours(tokens, attention_mask=torch.arange(16).expand(2, 16) > 2)

    def losses(model):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05)
        return [gpt2.train_step(model, optimizer, tokens) for _ in range(3)]

    with torch.profiler.profile() as profile:
        found = losses(ours)
    used = {event.name for event in profile.events()}
    assert {
        f"tegula::{name}_backward" for name in ("matmul", "attention", "layer_norm", "cross_entropy")
    } <= used
    assert not used & {"aten::mm", "aten::addmm", "aten::bmm"}
    assert found == pytest.approx(losses(eager), rel=1e-4)
    assert found[-1] < found[0]
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
