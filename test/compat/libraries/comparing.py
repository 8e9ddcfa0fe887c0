import torch


def assert_near(found, expected, tolerance, what="the result"):
    """By the largest error, relative to the largest value."""
    assert found.shape == expected.shape, what
    error = (found.double() - expected.double()).abs().max() / expected.double().abs().max().clamp(min=1e-6)
    assert error <= tolerance, f"{what} is off by {error:.2g}"


def compare_with_gradients(library, reference, inputs, tolerance):
    """The reference runs in fp64, on the same rounded inputs."""
    results = []
    for function, dtype in ((library, None), (reference, torch.float64)):
        leaves = [each.to(dtype or each.dtype, copy=True).requires_grad_() for each in inputs]
        outputs = function(*(each.clone() for each in leaves))  # Some operators work in place.
        outputs = [
            each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None
        ]
        values = [each.detach().clone() for each in outputs]
        draw = torch.Generator().manual_seed(1)
        upstream = [torch.randn(each.shape, generator=draw).bfloat16().to(each.dtype) for each in outputs]
        results.append((values, torch.autograd.grad(outputs, leaves, upstream)))
    for kind, found, expected in zip(("output", "gradient"), *results, strict=True):
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_near(*pair, tolerance, f"{kind} {position}")
