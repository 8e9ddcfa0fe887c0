"""cut-cross-entropy, whose programs add to each other's results under spin locks."""

import pytest
import torch
import torch.nn.functional as F
from cut_cross_entropy import linear_cross_entropy

from compat.libraries.comparing import compare_with_gradients


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float16, {"softcap": 5.0, "shift": True, "reduction": "none"})],
    ids=["plain", "capped"],
)
def test_linear_cross_entropy(dtype, options):
    labels = torch.randint(300, (2, 75))
    labels[0, 3:9] = -100

    def reference(hidden, classifier):
        logits, wanted = hidden @ classifier.T, labels
        if cap := options.get("softcap"):
            logits = cap * torch.tanh(logits / cap)
        if options.get("shift"):
            logits, wanted = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.mT, wanted, reduction=options.get("reduction", "mean"))

    inputs = [torch.randn(2, 75, 80).to(dtype), (torch.randn(300, 80) / 6).to(dtype)]
    compare_with_gradients(
        lambda *args: linear_cross_entropy(*args, labels, **options), reference, inputs, 2e-2
    )
