"""Accesses in which no two threads meet get no barrier, and their near neighbours keep theirs."""

import numpy as np
import pytest

import tegula
from kernel_tools import kernel_of
from tegula import sim

PRELUDE = """
x += 8192 + tl.program_id(0) * 32768
i = tl.program_id(0) * 512 + tl.arange(0, 512)
c, wide = tl.arange(0, 512), tl.arange(0, 1024)
r, d = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
"""
ORDINARY = {"n": 48, "stride": 80, "m": 13}


def update(pointer, mask=None, to=None):
    return f"tl.store({to or pointer}, tl.load({pointer}, {mask}) * 3 + 1, {mask})"


def rotate(first, second, mask=None):
    return (
        f"p, q, on = x + {first}, x + {second}, {mask}; a, b = tl.load(p, on), tl.load(q, on);"
        " tl.store(p, a - b, on); tl.store(q, a + b, on)"
    )


def fill(*places):
    """Each place is an offset and a mask."""
    return "; ".join(f"tl.store(x + {at}, {k} + {at}, {on})" for k, (at, on) in enumerate(places))


def loop(head, body):
    return f"for i in range({head}):\n    {body}"


def stepping(step):
    return f"p = x + c\nwhile m > 0:\n    {update('p')}; p += {step}; m -= 1"


def split_pairs(second):
    return (
        "a, b = tl.split(tl.reshape(tl.load(x + wide), [512, 2]));"
        f" tl.store(x + 2 * c, b); tl.store(x + 2 * c + {second}, a)"
    )


ROWS, CELLS = "r * stride + d", "(r < m) & (d < n)"
FLAT, SLOTS = "i // 32 * 64 + i % 32", "(r + n) % 16 * 64 + d"
# name: a body that needs neither a barrier nor a precondition, and a near one that needs a barrier
PROVEN = {
    "in place": (update("x + c", "c < n"), update("x + c", "c < n", to="x + c + 1")),
    "at an unknown start": (update("x + n % 7 + c"), update("x + c + n", to="x + c + m")),
    "in order": (update("x + 511 - c"), update("x + 511 - c", to="x + c")),
    "with no copies": (
        update("x + tl.arange(0, 128)"),
        update("x + tl.arange(0, 128)", to="x + 1 + tl.arange(0, 128)"),
    ),
    "with idle copies": (
        update("x + tl.arange(0, 64)"),
        f"v = tl.load(x + d); {fill(('d', None))}; tl.store(x + 64 + r * 32 + d, v)",
    ),
    "in one layout": (update("x + r * 32 + d"), update("x + r * 32 + d", to="x + r + d * 16")),
    "permuted": (update("x + (c + 5) % 512"), update("x + (c + 5) % 512", to="x + c")),
    "padded": (
        update("x + tl.arange(0, 500)"),
        update("x + tl.arange(0, 500)", to="x + 499 + tl.arange(0, 500)"),
    ),
    "halves": (rotate("r * 64 + d", "r * 64 + d + 32"), rotate("r * 64 + d", "r * 64 + d + 31")),
    "masked halves": (
        rotate("r * 40 + d", "r * 40 + d + 20", "d < 20"),
        rotate("r * 40 + d", "r * 40 + d + 20", "d < 21"),
    ),
    "interleaved": (rotate("2 * c", "2 * c + 1", "c < n"), rotate("2 * c", "2 * c + 2", "c < n")),
    "interleaved stores": (
        fill(*((f"3 * c + {k}", None) for k in (0, 1, 2))),
        fill(*((f"3 * c + {k}", None) for k in (0, 1, 3))),
    ),
    "split pairs": (split_pairs(1), split_pairs(9)),
    "blocks": (
        loop("0, n * 40, 512", update("x + i + c", "i + c < n * 40")),
        loop("0, n * 40, 511", update("x + i + c")),
    ),
    "blocks of 500": (
        loop("0, n * 40, 500", update("x + i + tl.arange(0, 500)")),
        loop("0, n * 40, 499", update("x + i + tl.arange(0, 500)")),
    ),
    "two passes": (
        loop("0, 2048, 512", fill(("i + c", None))) + "\n" + loop("0, n * 32, 512", update("x + i + c")),
        loop("0, 2048, 512", fill(("i + c", None))) + "\n" + loop("16, n * 32, 512", update("x + i + c")),
    ),
    "accumulation": (loop("m", update("x + c")), loop("m", update("x + i % 2 + c"))),
    "a moving pointer": (stepping(512), stepping(496)),
    "a flat index": (rotate(FLAT, f"{FLAT} + 32", "i < n * 16"), rotate(FLAT, f"{FLAT} + 16")),
    "scattered rows": (
        fill((SLOTS, None), (f"{SLOTS} + 32", None)),
        fill((SLOTS, None), (f"{SLOTS} + 33", None)),
    ),
    "scalar stores": (fill(("n", None), ("48", None), ("m", None)), fill(("n", None), ("c", None))),
    "other scalars": (update("x + n", to="x + n + 1 + c"), update("x + n", to="x + n + c")),
    "one scalar": (
        update("x + n", to="x + m"),
        "v = tl.load(x + n); tl.store(x + n, 1); tl.store(x + 64 + c, v)",
    ),
    "another width": (
        update("x.to(tl.pointer_type(tl.int16)) + c"),
        update("x + c", to="x.to(tl.pointer_type(tl.int16)) + c"),
    ),
}
# name: a body that needs no barrier in ordinary launches, and the arguments with which it does
CHECKED = {
    "rows": (update(f"x + {ROWS}", CELLS), [{"stride": 31}, {"stride": 0, "m": 2, "n": 16}, {"stride": -16}]),
    "narrow rows": (update(f"x + {ROWS}", "d < n - 30"), [{"stride": 17}]),
    "two strides": (update("x + r * m + d * n * 5"), [{"n": 39}, {"m": 0}]),
    "halves of rows": (rotate(ROWS, f"{ROWS} + 32", "r < m"), [{"stride": 63}, {"stride": 32}]),
    "halves of a run-time size": (rotate(ROWS, f"{ROWS} + n // 2", "d < n // 2"), [{"stride": 47}]),
    "heads with such halves": (rotate("r * 64 + d", "r * 64 + d + n // 2", "d < n // 2"), [{"n": 66}]),
    "interleaved rows": (rotate(f"{ROWS} + d", f"{ROWS} + d + 1", "r < m"), [{"stride": 63}]),
    "thirds": (fill(*((f"{k} * stride + c", "c < n") for k in range(3))), [{"stride": 47}, {"stride": 0}]),
    "unequal parts": (fill(("c", "c < m"), ("m + c", "c < stride"), ("m + stride + c", "c < n")), []),
    "a loop over rows": (loop("m", update("x + i * stride + c", "c < n")), [{"stride": 47}, {"stride": -16}]),
    "a loop over columns": (loop("0, n, 32", update(f"x + {ROWS} + i", "i + d < n")), [{"stride": 47}]),
}


def barriers_in(body, monkeypatch, **arguments):
    """How many ran, and whether there are preconditions. Checks the result, and the simulator finds races."""
    kernel, arguments = kernel_of("x, n, stride, m", PRELUDE + body), ORDINARY | arguments
    found = np.random.default_rng(0).integers(0, 1 << 20, 2 * 32768, np.int32)
    expected = found.copy()
    with sim.recording() as launches:
        compiled = kernel[(2,)](found, **arguments)
    with monkeypatch.context() as patch:
        patch.setattr(tegula.settings, "target", "interpret")
        kernel[(2,)](expected, **arguments)
    np.testing.assert_array_equal(found, expected)
    return sim.Profile(launches).total.barriers, bool(compiled.metadata.preconditions)


def compiled_from(body, **options):
    kernel = kernel_of("x, n, stride, m", PRELUDE + body)
    return kernel.specialize(np.int32, **ORDINARY, **options)


@pytest.mark.parametrize("kind", PROVEN)
def test_only_the_near_neighbour_has_a_barrier(simulated, monkeypatch, kind):
    body, neighbour = PROVEN[kind]
    assert barriers_in(body, monkeypatch) == (0, FLAT in body)  # Wide accesses need `i` not to wrap.
    assert barriers_in(neighbour, monkeypatch)[0]


@pytest.mark.parametrize("kind", CHECKED)
def test_only_launches_that_overlap_have_a_barrier(simulated, monkeypatch, kind):
    body, overlapping = CHECKED[kind]
    assert barriers_in(body, monkeypatch) == (0, True)
    compiled = compiled_from(body)
    assert "bar.sync" in compiled.unconditional.asm["ptx"]
    for changes in overlapping:
        assert compiled.code_for((2, 1, 1), [0, *(ORDINARY | changes).values()]) is compiled.unconditional


@pytest.mark.parametrize("stride", [48, 47, 0, -16, -48])
def test_rows_that_overlap_are_updated_in_order(simulated, monkeypatch, stride):
    barriers, _ = barriers_in(CHECKED["a loop over rows"][0], monkeypatch, stride=stride)
    assert bool(barriers) == (stride != 48)


@pytest.mark.parametrize(
    ("kind", "changes", "is_fast"),
    [
        ("rows", {"stride": 32}, True),
        ("rows", {"stride": 5, "n": 5}, True),
        ("rows", {"stride": 0, "m": 1}, True),
        ("rows", {"stride": 1 << 30}, False),  # The fifth row wraps onto the first.
        ("two strides", {"n": 2, "m": 311}, True),
        ("halves of rows", {"stride": 64}, True),
        ("unequal parts", {"m": 500, "stride": 3, "n": 200}, True),
        ("unequal parts", {"m": 0}, True),
        ("a loop over columns", {"stride": 1000, "n": 1000}, True),
    ],
)
def test_preconditions_ask_for_no_more_than_they_need(simulated, kind, changes, is_fast):
    compiled = compiled_from(CHECKED[kind][0])
    assert (compiled.code_for((2, 1, 1), [0, *(ORDINARY | changes).values()]) is compiled) == is_fast


@pytest.mark.parametrize(
    "body",
    [
        update("x + c + m", to="x + c"),
        update(f"x + {ROWS}", "d < tl.load(x - 1)"),
        update("x + r * (stride + n) + d"),
        update("x + tl.load(x + c - 512)"),
        "tl.store(x + c, tl.load(x + c, volatile=True))",
        "tl.store(x + c, 1); tl.atomic_add(x + c, 1, sem='relaxed')",
        "x += tl.inline_asm_elementwise('mov.u32 $0, %laneid;', '=r', [], tl.int32, True, 1); "
        + update("x + c"),
        loop("m", f"x += tl.load(x - 1); {fill(('c', None))}"),
    ],
    ids=["shift", "loaded width", "sum", "gather", "volatile", "atomic", "lane", "loaded step"],
)
def test_what_no_launch_can_vouch_for_keeps_its_barrier(simulated, body):
    compiled = compiled_from(body)
    assert "bar.sync" in compiled.asm["ptx"]
    assert not compiled.metadata.preconditions


def test_arguments_that_share_a_storage_may_lie_anywhere(simulated):
    kernel = kernel_of("x, y", "c = tl.arange(0, 512)\ntl.store(y + c, tl.load(x + c))")
    data = np.arange(528, dtype=np.int32)
    assert "bar.sync" in kernel[(1,)](data, data[16:]).asm["ptx"]
    np.testing.assert_array_equal(data[16:], np.arange(512))


def test_copies_need_a_barrier_only_within_an_iteration(simulated):
    narrow = "tl.arange(0, 64)"
    for step, count in [(64, 1), (63, 2)]:
        at = f"x + i + {narrow}"
        body = loop(f"0, n * 16, {step}", f"v = tl.load({at}); m += tl.load({at}); tl.store({at}, v + m)")
        assert compiled_from(body).asm["tilegpu"].count("tilegpu.sync") == count


def test_an_inner_loop_starts_again_in_each_iteration_of_the_outer_one(simulated, monkeypatch):
    inner = "for j in range(3):\n        tl.store(x + j * 64 + 63 - tl.arange(0, 64), i)"
    body = loop("m", f"tl.store(x + i % 3 * 64 + tl.arange(0, 64), -i)\n    {inner}")
    assert barriers_in(body, monkeypatch)[0]


def test_a_long_unrolled_kernel_gets_few_barriers(simulated):
    body = f"for i in tl.static_range(80):\n    {update('x + i * stride + tl.arange(0, 128)')}"
    assert 1 <= compiled_from(body).asm["tilegpu"].count("tilegpu.sync") <= 2
