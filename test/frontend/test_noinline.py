"""A `noinline` helper is traced once for each signature, and means what it would if it were inlined."""

import numpy as np

import tegula
import tegula.language as tl
from kernel_tools import check

X = np.arange(4, dtype=np.float32)


@tegula.jit(noinline=True)
def count_up(x, limit):
    tl.static_print("traced")
    if limit < 0:
        return x, 7
    for i in range(limit):
        x += i
    return x, 7


@tegula.jit(noinline=True)
def twice(x, limit):
    return count_up(count_up(x, limit)[0], limit)[0]


@tegula.jit(noinline=True)
def upto(n):
    return range(n)


def test_each_signature_is_traced_once(target, capsys, monkeypatch):
    monkeypatch.setattr(tegula.settings, "always_compile", True)
    setup = """
        total = 0  # It widens, so the first calls stand in a loop that is thrown away.
        for _ in upto(n):
            total += twice(x, n)
        for _ in upto(n - 1):
            total += twice(total, -n)
        y, size = count_up(x.to(tl.float16), n)
    """
    expected = {
        "total": 12 * (X + 6),
        "y": (X + 3).astype(np.float16),
        "tl.zeros([size], tl.int8)": np.zeros(7, np.int8),
    }
    check(
        expected,
        {"x": X, "n": np.int32(3)},
        setup=setup,
        names={"twice": twice, "count_up": count_up, "upto": upto},
    )
    assert capsys.readouterr().out.count("traced") == 2
