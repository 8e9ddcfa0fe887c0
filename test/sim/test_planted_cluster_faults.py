"""Each case runs good PTX for a cluster of two, which must pass, and then the same with one edit."""

import pytest

from sim.device import Reported
from sim.snippets import run_snippet
from sim.test_planted_faults import case

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
BEGIN, END = SYNC.replace("wait", "wait.aligned"), SYNC.replace("wait", "wait.acquire")
# Thread 0 is %p0. In the other program, %r5 is the tile and %r6 the thread's word.
START = f"""
    setp.eq.u32 %p0, %r0, 0; xor.b32 %r4, %r1, 1;
    mapa.shared::cluster.u32 %r5, %r2, %r4; mapa.shared::cluster.u32 %r6, %r3, %r4;
    @%p0 mbarrier.init.shared.b64 [tile+2048], 1; {BEGIN}
"""
WAIT = "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p1, [tile+2048], 0; @!%p1 bra again;"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tile+2048], 256;"
PUT, GET = "st.shared::cluster.b32 [%r6], %r1;", "ld.shared.b32 %r7, [%r3];"
ARRIVE = "@%p0 mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r5+2048];"
SIGNALLED = f"{START} {PUT} bar.sync 0; {ARRIVE} {WAIT} {GET}"
PULLED = f"{START} st.shared.b32 [%r3], 1; {SYNC} ld.shared::cluster.b32 %r7, [%r6]; {END}"
SIGNALS = "mbarrier::complete_tx::bytes"
TO_BOTH = f"cp.async.bulk.shared::cluster.global.{SIGNALS}.multicast::cluster"
MULTICAST = f"""
    {START} {EXPECT} mad.lo.u32 %r8, %r1, 128, %r2; mov.b16 %h0, 3;
    @%p0 {TO_BOTH} [%r8], [%d0], 128, [tile+2048], %h0;
    {WAIT} {GET}
"""
STORED = f"{START} {EXPECT} st.async.shared::cluster.{SIGNALS}.b32 [%r6], %r0, [%r5+2048]; {WAIT} {GET}"
COPIED = f"""
    {START} st.shared.b32 [%r3+256], %r0; fence.proxy.async; bar.sync 0; {EXPECT}
    @%p0 cp.async.bulk.shared::cluster.shared::cta.{SIGNALS} [%r5], [tile+256], 256, [%r5+2048];
    {WAIT} {GET} {END}
"""
ALLOCATE = "@%p2 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [tile+3072], 32;"
FREE = "@%p2 tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r7, 32;"
PAIR = f"""
    {START} setp.lt.u32 %p2, %r0, 32; {ALLOCATE} st.shared.b32 [%r3], 0; fence.proxy.async; {SYNC}
    ld.shared.b32 %r7, [tile+3072]; setp.eq.and.u32 %p3, %r1, 0, %p0; mov.b16 %h0, 3;
    @%p3 tcgen05.mma.cta_group::2.kind::f16 [%r7], 0x400000080040, 0x400000080040, 0x10040010, 0;
    @%p3 tcgen05.commit.cta_group::2.mbarrier::arrive::one.multicast::cluster.b64 [tile+2048], %h0;
    {WAIT} {FREE}
"""
LEFT = "the program ends while another|a program that has ended"

CASES = [
    case(
        "no barrier between",
        f"{START} {PUT} {SYNC} {GET}",
        SYNC,
        "bar.sync 0;",
        "unwritten|no barrier of the cluster",
    ),
    case(
        "a relaxed barrier",
        f"{START} {PUT} {SYNC} {GET}",
        SYNC,
        SYNC.replace("arrive", "arrive.relaxed"),
        "no barrier of the cluster",
    ),
    case(
        "a write after the arrival",
        f"{START} {PUT} {SYNC} {GET}",
        f"{PUT} {SYNC}",
        f"barrier.cluster.arrive; {PUT} barrier.cluster.wait;",
        "no barrier of the cluster|unwritten",
    ),
    case(
        "a fence for mbarriers alone",
        f"{START} {PUT} fence.acq_rel.cluster; {SYNC.replace('arrive', 'arrive.relaxed')} {GET}",
        "acq_rel",
        "mbarrier_init.release",
        "no release of .cluster scope",
    ),
    case("the other may not have started", f"{START} {PUT} {END}", BEGIN, "", "may not have started"),
    case("the other may have ended", PULLED, END, "", LEFT),
    case(
        "an address of another program",
        PULLED,
        "ld.shared::cluster",
        "ld.shared::cta",
        "lacks .shared::cluster",
    ),
    case("a rank that there is not", PULLED, "%r1, 1;", "%r1, 2;", "out-of-bounds access to shared"),
    case("a release to the program alone", SIGNALLED, ".release.cluster", "", "no release of .cluster scope"),
    case(
        "a relaxed arrival needs a fence",
        SIGNALLED.replace(ARRIVE, "fence.acq_rel.cluster;" + ARRIVE.replace("release", "relaxed")),
        "fence.acq_rel.cluster;",
        "",
        "no barrier of the cluster",
    ),
    case("one thread releases for all", SIGNALLED, "bar.sync 0;", "", "no barrier of the cluster|unwritten"),
    case(
        "a wait at the other's mbarrier",
        SIGNALLED,
        "shared.b64 %p1, [tile+2048]",
        "shared::cluster.b64 %p1, [%r5+2048]",
        "only at an mbarrier of its own",
    ),
    case(
        "atomics of too narrow a scope",
        f"{START} st.shared.b32 [%r3], 0; {SYNC} red.cluster.shared.add.u32 [%r3], 1;"
        f"red.cluster.shared::cluster.add.u32 [%r6], 1; {END}",
        "red.cluster",
        "red.cta",
        "no barrier of the cluster",
    ),
    case(
        "a flag of too narrow a scope",
        f"{START} @%p0 st.shared.b32 [tile+1024], 0; {SYNC} {PUT} bar.sync 0;"
        "@%p0 st.release.cluster.shared::cluster.b32 [%r5+1024], 1;"
        "spin: ld.acquire.cluster.shared.b32 %r8, [tile+1024];"
        f"setp.eq.u32 %p1, %r8, 0; @%p1 bra spin; {GET} {END}",
        "release.cluster",
        "release.cta",
        "no barrier of the cluster",
    ),
    case(
        "global memory",
        f"{START} mad.wide.u32 %d2, %r1, 256, %d1; st.global.b32 [%d2], 1; {SYNC}"
        "mad.wide.u32 %d2, %r4, 256, %d1; ld.global.b32 %r7, [%d2];",
        SYNC,
        "",
        "global-memory race",
    ),
    case("a multicast is not waited for", MULTICAST, f"{WAIT} {GET}", END, "the program ends"),
    case(
        "a multicast is read early", MULTICAST, f"{WAIT} {GET}", f"{SYNC} {GET} {WAIT}", "asynchronous result"
    ),
    case(
        "a multicast over what the other reads",
        MULTICAST.replace(BEGIN, f"st.shared.b32 [%r3], 0; {BEGIN} {GET} fence.proxy.async; {SYNC}"),
        SYNC,
        "bar.sync 0;",
        "no barrier of the cluster|missing proxy fence",
    ),
    case("a multicast beyond the cluster", MULTICAST, "%h0, 3", "%h0, 7", "has no rank 2"),
    case(
        "an asynchronous store is read early",
        STORED,
        f"{WAIT} {GET}",
        f"{SYNC} {GET} {WAIT}",
        "asynchronous result",
    ),
    case(
        "its mbarrier is elsewhere",
        STORED,
        "%r0, [%r5+2048]",
        "%r0, [tile+2048]",
        "an mbarrier in the shared memory that it writes",
    ),
    case("a copy's source ends", COPIED, END, "", "the program ends before the wait"),
    case("a copy with no proxy fence", COPIED, "fence.proxy.async;", "", "missing proxy fence"),
    case("two arrivals", PULLED, END, f"barrier.cluster.arrive; {END}", "a second barrier.cluster.arrive"),
    case("a wait with no arrival", PULLED, END, "barrier.cluster.wait;", "no arrival before it"),
    case(
        "a pair's other operand is not ready",
        PAIR,
        SYNC,
        "bar.sync 0;",
        "no barrier of the cluster|unwritten",
    ),
    case(
        "only one of a pair hears of the commit",
        PAIR,
        "%h0, 3",
        "%h0, 1",
        r"deadlock.*program \(1, 0, 0\)",
    ),
    case(
        "one of a pair frees too early",
        PAIR,
        WAIT,
        f"setp.eq.u32 %p4, %r1, 1; @%p4 bra over; {WAIT} over:",
        "tcgen05.commit|not all allocated",
    ),
    case(
        "one of a pair does not allocate",
        PAIR,
        "%p2, %r0, 32;",
        "%p2, %r0, 32; setp.eq.and.u32 %p2, %r1, 0, %p2;",
        "deadlock",
    ),
]


def run(body, order):
    return run_snippet(body, grid=2, cluster=2, arch="sm_100", races=True, order=order)


@pytest.mark.parametrize(("body", "old", "new", "report", "options"), CASES)
def test_one_edit_is_reported(body, old, new, report, options):
    assert old in body
    for order in ("forward", "reverse", "random:1"):
        run(body, order)
        with pytest.raises(Reported, match="(?s)" + report if order == "forward" else None):
            run(body.replace(old, new), order)
