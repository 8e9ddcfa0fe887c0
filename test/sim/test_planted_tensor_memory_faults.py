"""Each case runs good PTX for tcgen05, which must pass, and then the same with one edit."""

import numpy as np
import pytest

from sim.device import Reported
from sim.snippets import run_snippet
from sim.test_planted_faults import case

# Thread 0 is %p0 and its warp %p2. %r4 is the allocation, and %r5 the warp's own lanes of it.
START = """
    setp.eq.u32 %p0, %r0, 0; setp.lt.u32 %p2, %r0, 32;
    @%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [tile+3072], 32;
    @%p0 mbarrier.init.shared.b64 [tile+3080], 1; @%p0 mbarrier.init.shared.b64 [tile+3088], 128;
    shl.b32 %r6, %r0, 4; add.u32 %r6, %r6, %r2; mov.b32 %r7, 0x3c003c00;
    st.shared.v4.b32 [%r6], {%r7, %r7, %r7, %r7}; fence.proxy.async; bar.sync 0;
    ld.shared.b32 %r4, [tile+3072]; and.b32 %r5, %r0, 96; mad.lo.u32 %r5, %r5, 65536, %r4;
    mov.b64 %d2, 0x400000080040;
"""
FREE = "@%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r4, 32;"
END = f"bar.sync 2; {FREE}"
MMA = "@%p0 tcgen05.mma.cta_group::1.kind::f16 [%r4], %d2, %d2, 0x8020010, 0;"  # 128 x 8 x 16 ones.
COMMIT = "@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [tile+3080];"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p1, [tile+3080], 0; @!%p1 bra again; }"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r8}, [%r5+0];"
LOADED, STORED = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
STORE = "tcgen05.st.sync.aligned.32x32b.x8.b32 [%r5+8], {%r7, %r7, %r7, %r7, %r7, %r7, %r7, %r7};"
PRODUCT = f"{START} {MMA} {COMMIT} {WAIT} {LOAD} {LOADED} st.global.b32 [%d1], %r8; {END}"
HELD_A = MMA.replace("%d2,", "[%r4+8],", 1)
COPY = "@%p0 tcgen05.cp.cta_group::1.128x256b [%r4+8], %d2;"
AFTER = "tcgen05.fence::after_thread_sync;"
RELAXED = f"""
    {START} {STORE} {STORED} tcgen05.fence::before_thread_sync;
    mbarrier.arrive.relaxed.cluster.shared.b64 _, [tile+3088];
    {WAIT.replace("parity", "parity.relaxed.cluster").replace("3080", "3088")} {AFTER}
    {HELD_A} {COMMIT} {WAIT} {END}
"""
BY_COMMIT = r"before the wait \(tcgen05.commit"

CASES = [
    case("a read before the wait", PRODUCT, WAIT, "bar.sync 1;", f"asynchronous result {BY_COMMIT}"),
    case("a commit too early", PRODUCT, f"{MMA} {COMMIT}", f"{COMMIT} {MMA}", BY_COMMIT),
    case(
        "another thread's commit",
        PRODUCT,
        COMMIT,
        "setp.eq.u32 %p3, %r0, 1; bar.sync 1;" + COMMIT.replace("%p0", "%p3"),
        BY_COMMIT,
    ),
    case("no commit", PRODUCT, COMMIT, "", "deadlock.*mbarrier.try_wait"),
    case(
        "an operand is overwritten",
        f"{START} {MMA} {COMMIT} {WAIT} @%p0 st.shared.b32 [tile], 0; {END}",
        f"{WAIT} @%p0 st.shared.b32 [tile], 0;",
        f"@%p0 st.shared.b32 [tile], 0; {WAIT}",
        f"buffer {BY_COMMIT}.*of shared memory",
    ),
    case(
        "A is overwritten",
        f"{START} {STORE} {STORED} bar.sync 1; {HELD_A} {COMMIT} {WAIT} {STORE} {STORED} {END}",
        f"{WAIT} {STORE}",
        f"bar.sync 3; {STORE} {WAIT}",
        f"buffer {BY_COMMIT}.*of tensor memory",
    ),
    case("no proxy fence", PRODUCT, "fence.proxy.async;", "", "missing proxy fence.*reads shared"),
    case(
        "no wait for a store",
        f"{START} {STORE} {STORED} bar.sync 1; {HELD_A} {COMMIT} {WAIT} {END}",
        STORED,
        "",
        r"result before the wait \(tcgen05.wait::st",
    ),
    case(
        "no barrier after a store",
        f"{START} {STORE} {STORED} bar.sync 1; {HELD_A} {COMMIT} {WAIT} {END}",
        "bar.sync 1;",
        "",
        "unwritten tensor memory|tcgen05.wait::st",
    ),
    case("no wait for a load", PRODUCT, LOADED, "", r"buffer before the wait \(tcgen05.wait::ld"),
    case(
        "a relaxed mbarrier needs the first fence",
        RELAXED,
        "tcgen05.fence::before_thread_sync;",
        "",
        "wait::st",
    ),
    case("and the second", RELAXED, AFTER, "", "wait::st"),
    case(
        "a copy comes before a product",
        f"{START} {COPY} {HELD_A} {COMMIT} {WAIT} {END}",
        COPY,
        "",
        "unwritten tensor",
    ),
    case(
        "products of two threads",
        f"{START} {MMA} bar.sync 1; setp.eq.u32 %p0, %r0, 64; {MMA} {COMMIT} {WAIT} {END}",
        "bar.sync 1;",
        "",
        BY_COMMIT,
    ),
    case(
        "an unwritten accumulator",
        PRODUCT,
        "0x8020010, 0",
        "0x8020010, 1",
        "unwritten tensor memory at lane 0",
    ),
    case("another warp's lanes", PRODUCT, "[%r5+0]", "[%r4]", "warp [123] has the lanes"),
    case("columns past the allocation", PRODUCT, "[%r5+0]", "[%r5+32]", "not all allocated"),
    case(
        "the allocation is not at 0", PRODUCT, "f16 [%r4]", "f16 [0]", "columns 0 to 7 are not all allocated"
    ),
    case("a use after the dealloc", PRODUCT, END, f"{END} bar.sync 1; {LOAD}", "not all allocated"),
    case("a dealloc too early", PRODUCT, "bar.sync 2;", "", "wait::ld|not all allocated"),
    case("a leak", PRODUCT, FREE, "", "ends with 32 columns of tensor memory allocated"),
    case("a dealloc of another size", PRODUCT, "%r4, 32;", "%r4, 64;", "no allocation"),
    case("a size that is no power of two", PRODUCT, "3072], 32", "3072], 96", "not 96"),
    case("one thread allocates", PRODUCT, "@%p2 tcgen05.alloc", "@%p0 tcgen05.alloc", "divergent warp"),
    case(
        "too many columns",
        PRODUCT,
        "@%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [tile+3072], 32",
        "tcgen05.alloc.cta_group::1.sync.aligned.b32 [tile+3072], 512",
        "deadlock.*holds 512",
    ),
    case(
        "an allocation with no permit",
        PRODUCT,
        "@%p2 tcgen05.alloc",
        "@%p2 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; @%p2 tcgen05.alloc",
        "comes after tcgen05.relinquish",
    ),
    case("a descriptor of wgmma's", PRODUCT, "0x400000080040", "0x80040", "bit 46 must be set"),
    case("a shape that there is not", PRODUCT, "0x8020010", "0x2020010", "no product of this shape"),
    case("types of another kind", PRODUCT, "kind::f16", "kind::tf32", "no such input types"),
]


def run(body, order, data=None):
    return run_snippet(body, threads=128, data=data, arch="sm_100", order=order)


@pytest.mark.parametrize(("body", "old", "new", "report", "options"), CASES)
def test_one_edit_is_reported(body, old, new, report, options):
    assert old in body
    for order in ("forward", "reverse", "random:1"):
        run(body, order)
        with pytest.raises(Reported, match="(?s)" + report if order == "forward" else None):
            run(body.replace(old, new), order)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ("0x8020010, 1", [32] * 128),
        ("0x8022010, 1, 2", [16 / 4 - 16] * 128),
        ("0x8020010, {0, 1, 0, 0xffff0000}, 1", [32] * 32 + [16] + [32] * 79 + [16] * 16),
    ],
)
def test_negation_halving_and_disabled_lanes(second, expected):
    body = PRODUCT.replace(MMA, MMA + MMA.replace("0x8020010, 0", second))
    assert run(body, None, np.zeros(128, np.float32)).tolist() == expected


@pytest.mark.parametrize(
    ("shape", "quarters"),
    [
        ("128x128b", [0, 1, 2, 3]),
        ("64x128b.warpx2::02_13", [0, 1, 0, 1]),
        ("64x128b.warpx2::01_23", [0, 0, 1, 1]),
    ],
)
def test_copies_repeat_rows(shape, quarters):
    copy = f"@%p0 tcgen05.cp.cta_group::1.{shape} [%r4], 0x400800000040;"
    body = PRODUCT.replace(MMA, copy).replace("%r7, 0x3c003c00", "%r7, %r0")
    assert run(body, None)[:128].tolist() == [32 * each + row for each in quarters for row in range(32)]
