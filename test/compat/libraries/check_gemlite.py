"""gemlite's matmuls with quantised weights, against the same weights in floats."""

import pytest
import torch

from compat.libraries.absent_gpu import host_as_gpu
from compat.libraries.comparing import assert_near

with host_as_gpu():
    from gemlite import helper

INPUTS, OUTPUTS, GROUP = 512, 256, 64


@pytest.fixture(autouse=True)
def on_the_host():
    with host_as_gpu():
        yield


@pytest.mark.parametrize(
    ("bits", "kernel", "rows"),
    [
        (4, "GEMV", 1),
        (4, "GEMV_REVSPLITK", 1),
        (4, "GEMM_SPLITK", 7),
        (4, "GEMM", 70),
        (2, "GEMM_SPLITK", 16),
        (8, "GEMV_SPLITK", 1),
    ],
)
def test_grouped_integer_weights(bits, kernel, rows):
    codes = torch.randint(1 << bits, (OUTPUTS, INPUTS), dtype=torch.uint8)
    groups = OUTPUTS * INPUTS // GROUP
    scales = ((1 + torch.rand(groups, 1)) / (8 << bits)).half()
    zeros = torch.randint(1 << bits, (groups, 1)).half()
    weights = ((codes.view(-1, GROUP).float() - zeros) * scales).view(OUTPUTS, INPUTS)
    layer = helper.A16Wn().from_weights(codes, scales, zeros, bits, GROUP)
    for _ in range(2):  # The second launch takes the tuned config.
        x = torch.randn(rows, INPUTS).half()
        assert_near(layer.forward_manual(x, kernel), x.float() @ weights.T, 1e-2)


@pytest.mark.parametrize(
    ("scheme", "tolerance"),
    [
        ("A16W8_INT8", 2e-2),
        ("A8W8_int8_dynamic", 3e-2),
        ("A8W8_fp8_dynamic", 6e-2),
        ("A16W4_MXFP", 0.2),
        ("A8W8_MXFP_dynamic", 8e-2),
    ],
)
def test_quantising_a_layer(scheme, tolerance):
    """The tolerances are those of the formats."""
    linear = torch.nn.Linear(INPUTS, OUTPUTS, dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(70, INPUTS).bfloat16()
    expected = x.float() @ linear.weight.float().T + linear.bias
    assert_near(getattr(helper, scheme)(dtype=torch.bfloat16).from_linear(linear)(x), expected, tolerance)
