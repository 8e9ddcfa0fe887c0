"""A descriptor's `gather` and `scatter`, by TMA where the GPU has that."""

import numpy as np
import pytest

import tegula
import tegula.language as tl


@pytest.fixture(params=["sm_100", "sm_120"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    return request.param


def rows_of(x, width):
    return tegula.TensorDescriptor.from_tensor(x, (1, width))


def remarks(kernel):
    return [each["reason"] for each in kernel.metadata.backend["remarks"] if each["kind"] == "no TMA"]


def picked(x, rows):
    return np.where(((rows >= 0) & (rows < len(x)))[:, None], x[rows.clip(0, len(x) - 1)], 0)


@tegula.jit
def move_kernel(x, out, sources, targets, column, ROWS: tl.constexpr):
    at = tl.arange(0, ROWS)
    out.scatter(x.gather(tl.load(sources + at), column) + 1, tl.load(targets + at), column)


@pytest.mark.parametrize(
    ("count", "width", "column", "blocks"), [(8, 16, 16, 1), (64, 128, 32, 1), (64, 64, 0, 2), (32, 32, 3, 1)]
)
def test_rows_outside_are_padded_or_dropped(arch, rng, count, width, column, blocks):
    x, out = rng.integers(1, 99, (2, count - 2, 144)).astype(np.float16)
    sources, targets = (rng.permutation(np.arange(-1, count - 1, dtype=np.int32)) for _ in range(2))
    expected, is_kept = out.copy(), (targets >= 0) & (targets < len(out))
    expected[targets[is_kept], column : column + width] = (
        picked(x, sources)[is_kept, column : column + width] + 1
    )
    kernel = move_kernel[(1,)](
        rows_of(x, width), rows_of(out, width), sources, targets, column, count, num_ctas=blocks
    )
    np.testing.assert_array_equal(out, expected)
    is_aligned, ptx = column % 8 == 0, kernel.asm["ptx"]
    assert ("gather4" in ptx, "scatter4" in ptx) == (is_aligned, is_aligned and arch == "sm_100")
    assert bool(remarks(kernel)) != ("scatter4" in ptx)


@tegula.jit
def product_kernel(x, y, out, table, steps, ALONG_K: tl.constexpr, SPECIALIZE: tl.constexpr):
    """The rows that it gathers are those of the left operand, or with `ALONG_K` those of the right."""
    total, at = tl.zeros((64, 64), tl.float32), tl.arange(0, 64)
    rows = tl.load(table + at)
    for step in tl.range(steps, warp_specialize=SPECIALIZE):
        if ALONG_K:
            total = tl.dot(y.load([0, step * 64]), x.gather(tl.load(table + step * 64 + at), 0), total)
        else:
            total = tl.dot(x.gather(rows, step * 64), y.load([0, step * 64]).T, total)
    tl.store(out + at[:, None] * 64 + at, total)


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("along_k", [False, True])
def test_gathers_run_ahead(arch, rng, along_k, specialize):
    x, y = (rng.integers(-2, 3, (rows, 320)).astype(np.float16) for rows in (100, 64))
    table, out = rng.integers(-2, 102, 320, np.int32), np.zeros((64, 64), np.float32)
    views = rows_of(x, 64), tegula.TensorDescriptor.from_tensor(y, (64, 64))
    kernel = product_kernel[(1,)](*views, out, table, 5, along_k, specialize)
    gathered = picked(x, table).astype(float)
    np.testing.assert_array_equal(out, y @ gathered[:, :64] if along_k else gathered[:64] @ y.T)
    assert "gather4" in kernel.asm["ptx"] and "tilegpu.write" not in kernel.asm["tilegpu"]
    assert ("tilegpu.partition" in kernel.asm["tilegpu"]) == specialize
    assert {each["kind"] for each in kernel.metadata.backend["remarks"]} <= {"layout conversion in a loop"}
