"""Each case runs good PTX, which must pass, and then the same with one edit, which must be reported."""

import re

import numpy as np
import pytest
from cuda.bindings import driver

from sim import triton_kernels as kernels
from sim.device import Reported, TensorMap, call, launch, loaded
from sim.peers import with_triton
from sim.snippets import ptx_of, run_snippet
from tegula import sim

NEIGHBOUR = "xor.b32 %r4, %r3, 128;"  # The word of the same lane in the other warp.
FIRST = "setp.eq.u32 %p0, %r0, 0;"
MBARRIER = f"{FIRST} @%p0 mbarrier.init.shared.b64 [tile+2048], 1; bar.sync 0;"
BULK_LOAD = (
    "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tile+2048], 256;"
    "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%d0], 256, [tile+2048];"
)
WAIT = "again: mbarrier.try_wait.parity.shared.b64 %p1, [tile+2048], 0; @!%p1 bra again;"
BULK_STORE = (
    "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%d0], [tile], 256; cp.async.bulk.commit_group;"
)
STORE_WAIT = "cp.async.bulk.wait_group.read 0;"
FENCE = "fence.proxy.async;"
PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
WGMMA = f"""
    shl.b32 %r4, %r0, 4; add.u32 %r4, %r4, %r2; st.shared.v4.b32 [%r4], {{0, 0, 0, 0}}; {FENCE} bar.sync 0;
    mov.b64 %d2, 0x800080040; wgmma.fence.sync.aligned;
    {PRODUCT} {{%r8, %r9, %r10, %r11}}, {{%r12, %r13, %r14, %r15}}, %d2, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; mov.b32 %r16, %r8; add.u32 %r17, %r12, 1;
    wgmma.wait_group.sync.aligned 0; st.global.b32 [%d1], %r16;
"""
HANDOVER = f"""
    {FIRST} setp.eq.u32 %p1, %r1, 0; @%p1 bra reader;
    st.global.b32 [%d1], 7; bar.sync 0; @%p0 atom.release.gpu.global.exch.b32 %r4, [%d0+4000], 0; ret;
    reader: ld.acquire.gpu.global.b32 %r4, [%d0+4000]; setp.ne.u32 %p2, %r4, 0; @%p2 bra reader;
    ld.global.b32 %r5, [%d1];
"""
# Thread 1 of program 0 writes. Thread 0 releases, and thread 0 of program 1 acquires for its thread 1.
BY_LANES = f"""
    {FIRST} setp.eq.u32 %p3, %r0, 1; setp.eq.u32 %p1, %r1, 1; @%p1 bra reader;
    @%p3 st.global.b32 [%d0], 7; bar.warp.sync 3; @%p0 st.release.gpu.global.b32 [%d0+4000], 0; ret;
    reader: @!%p0 bra done;
    spin: ld.acquire.gpu.global.b32 %r4, [%d0+4000]; setp.ne.u32 %p2, %r4, 0; @%p2 bra spin;
    done: bar.warp.sync 0x3; @%p3 ld.global.b32 %r5, [%d0];
"""
BY_FENCES = """
    setp.eq.u32 %p1, %r1, 1; @%p1 bra reader;
    st.global.b32 [%d0], 7; fence.release.gpu; st.volatile.global.b32 [%d0+4000], 0; ret;
    reader: ld.volatile.global.b32 %r4, [%d0+4000]; setp.ne.u32 %p2, %r4, 0; @%p2 bra reader;
    fence.acquire.gpu; ld.global.b32 %r5, [%d0];
"""
# Program 1 changes the flag that program 0 released, and program 2 acquires that.
RELAYED = """
    setp.eq.u32 %p0, %r1, 0; @%p0 st.global.b32 [%d0], 7;
    @%p0 st.release.gpu.global.b32 [%d0+8], 100; @%p0 ret; add.u32 %r6, %r1, 99;
    spin: ld.relaxed.gpu.global.b32 %r4, [%d0+8]; setp.ne.u32 %p2, %r4, %r6; @%p2 bra spin;
    setp.eq.u32 %p1, %r1, 1; @%p1 atom.relaxed.gpu.global.exch.b32 %r4, [%d0+8], 101; @%p1 ret;
    ld.acquire.gpu.global.b32 %r4, [%d0+8]; ld.global.b32 %r5, [%d0];
"""
FILL_AND_STORE = f"{FIRST} st.shared.b32 [%r3], 1; {FENCE} bar.sync 0; {BULK_STORE}"
REFILL = f"{BULK_LOAD} {WAIT.replace('again', 'later').replace('], 0;', '], 1;')}"
READ_TILE = f"{MBARRIER} {BULK_LOAD} {WAIT} ld.shared.b32 %r4, [%r3];"
HAND_BACK = (
    "@%p0 mbarrier.init.shared.b64 [tile+2056], 1; bar.sync 0;"
    "@%p0 mbarrier.arrive.shared.b64 _, [tile+2056];"
    "empty: mbarrier.try_wait.parity.shared.b64 %p1, [tile+2056], 0; @!%p1 bra empty;"
)
TWO_PROGRAMS = {"grid": 2, "races": True}


@pytest.fixture(autouse=True)
def _forward():
    """Which of two accesses a report calls the earlier depends on the order."""
    with sim.running_in_order("forward"):
        yield


def case(name, body, old, new, report, **options):
    return pytest.param(body, old, new, report, options, id=name)


CASES = [
    case("past the end", "ld.global.b32 %r4, [%d1+3840];", "3840", "3844", "ILLEGAL_ADDRESS.*offset 4096 of"),
    case("before the start", "st.global.b32 [%d1+0], 1;", "+0", "+-4", "ILLEGAL_ADDRESS.*offset -4 of"),
    case("shared bounds", "st.shared.b32 [%r3+3840], 1;", "3840", "3844", "out-of-bounds access to shared"),
    case("null shared", "st.shared.b32 [%r3], 1;", "%r3", "0", "out-of-bounds access to shared"),
    case(
        "local bounds",
        ".local .align 4 .b8 own[8]; st.local.b32 [own+4], 1;",
        "+4",
        "+8",
        "out-of-bounds access to local",
    ),
    case("misaligned", "ld.global.v2.b32 {%r4, %r5}, [%d0+8];", "+8", "+4", "MISALIGNED.*multiple of 8"),
    case(
        "unwritten",
        "st.shared.b32 [%r3], 1; ld.shared.b32 %r4, [%r3];",
        "st.shared.b32",
        "st.shared.b16",
        "unwritten shared memory at offset 2",
    ),
    case(
        "read after write",
        f"st.shared.b32 [%r3], %r0; bar.sync 0; {NEIGHBOUR} setp.ge.u32 %p0, %r0, 32;"
        "@%p0 ld.shared.b32 %r5, [%r4];",
        "bar.sync 0;",
        "bar.warp.sync -1;",
        "shared-memory race: a read.*another thread's write",
    ),
    case(
        "write after read",
        f"st.shared.b32 [%r3], %r0; bar.sync 0; {NEIGHBOUR} setp.lt.u32 %p0, %r0, 32;"
        "@!%p0 ld.shared.b32 %r5, [%r4]; bar.sync 1; @%p0 st.shared.b32 [%r3], 99;",
        "bar.sync 1;",
        "",
        "shared-memory race: a write.*another thread's read",
    ),
    case(
        "lanes of one warp",
        "st.shared.b32 [%r3], %r0; bar.warp.sync -1; xor.b32 %r4, %r3, 4; ld.shared.b32 %r5, [%r4];",
        "bar.warp.sync -1;",
        "",
        "shared-memory race",
    ),
    case(
        "neighbouring bytes",
        "add.u32 %r4, %r2, %r0; and.b32 %r4, %r4, -1; st.shared.b8 [%r4], %r0;",
        "-1",
        "-2",
        "shared-memory race: a write at offset 0",
    ),
    case(
        "named barrier",
        "setp.lt.u32 %p0, %r0, 32; @%p0 st.shared.b32 [%r3], 1; @%p0 bar.arrive 1, 64; @%p0 ret;"
        f"bar.sync 1, 64; {NEIGHBOUR} ld.shared.b32 %r5, [%r4];",
        "@%p0 st.shared.b32 [%r3], 1; @%p0 bar.arrive 1, 64;",
        "@%p0 bar.arrive 1, 64; @%p0 st.shared.b32 [%r3], 1;",
        "shared-memory race",
    ),
    case(
        "exemption: all store one value",
        "st.shared.b32 [tile], %r1; ld.shared.b32 %r4, [tile];",
        "%r1",
        "%r0",
        "shared-memory race: a write",
    ),
    case(
        "exemption: only those who stored it may read it",
        "setp.lt.u32 %p0, %r0, 64; @%p0 st.shared.b32 [tile], 5; ld.shared.b32 %r4, [tile];",
        "64",
        "32",
        "shared-memory race: a read",
    ),
    case(
        "exemption: atomics",
        "st.shared.b32 [tile], 0; bar.sync 0; red.shared.add.u32 [tile], 1;"
        "bar.sync 1; ld.shared.b32 %r4, [tile];",
        "bar.sync 1;",
        "",
        "shared-memory race",
    ),
    case(
        "exemption: a copy of nothing",
        "cp.async.ca.shared.global [%r3], [%d1+99999], 4, 0; cp.async.wait_all; ld.shared.b32 %r4, [%r3];",
        "99999], 4, 0",
        "99996], 4, 1",
        "out-of-bounds access to global",
    ),
    case(
        "cp.async result",
        "cp.async.ca.shared.global [%r3], [%d1], 4; cp.async.commit_group; cp.async.commit_group;"
        "cp.async.wait_group 1; ld.shared.b32 %r4, [%r3];",
        "wait_group 1",
        "wait_group 2",
        r"use of an asynchronous result before the wait \(cp.async.wait_group",
    ),
    case(
        "cp.async not committed",
        "cp.async.ca.shared.global [%r3], [%d1], 4; cp.async.commit_group; cp.async.wait_group 0;"
        "st.shared.b32 [%r3], -1;",
        "cp.async.commit_group;",
        "",
        "reuse of an asynchronous operation's buffer",
    ),
    case(
        "TMA result",
        f"{MBARRIER} {BULK_LOAD} bar.sync 0; {WAIT} ld.shared.b32 %r4, [%r3];",
        WAIT,
        "",
        r"use of an asynchronous result before the wait \(mbarrier",
    ),
    case(
        "too many bytes expected",
        f"{MBARRIER} {BULK_LOAD} {WAIT}",
        "2048], 256;",
        "2048], 272;",
        "TIMEOUT.*deadlock.*expects 0 arrivals and 16 bytes",
    ),
    case(
        "mbarrier not initialised",
        f"{MBARRIER} {BULK_LOAD} {WAIT}",
        "2048], 1",
        "2056], 1",
        "not initialised",
    ),
    case(
        "mbarrier not yet visible", f"{MBARRIER} {BULK_LOAD} {WAIT}", "bar.sync 0;", "", "shared-memory race"
    ),
    case(
        "exemption: proxy fence before the barrier",
        f"{FIRST} st.shared.b32 [%r3], 1; {FENCE} bar.sync 0; {BULK_STORE} {STORE_WAIT}",
        FENCE,
        f"@%p0 {FENCE}",
        "missing proxy fence",
    ),
    case(
        "exemption: proxy fence after the barrier",
        f"{FIRST} st.shared.b32 [%r3], 1; bar.sync 0; @%p0 {FENCE} {BULK_STORE} {STORE_WAIT}",
        f"st.shared.b32 [%r3], 1; bar.sync 0; @%p0 {FENCE}",
        f"{FENCE} st.shared.b32 [%r3], 1; bar.sync 0;",
        "missing proxy fence",
    ),
    case(
        "TMA store's buffer",
        f"{FIRST} st.shared.b32 [%r3], 1; {FENCE} bar.sync 0; {BULK_STORE} {STORE_WAIT} bar.sync 1;"
        "st.shared.b32 [%r3], 2;",
        f"{STORE_WAIT} bar.sync 1;",
        f"bar.sync 1; {STORE_WAIT}",
        r"reuse of an asynchronous operation's buffer before the wait \(cp.async.bulk",
    ),
    case(
        "TMA store at the end",
        f"{FIRST} st.shared.b32 [%r3], 1; {FENCE} bar.sync 0; {BULK_STORE} {STORE_WAIT}",
        STORE_WAIT,
        "",
        "the program ends before the wait",
    ),
    case("exemption: accumulator copied", WGMMA, "aligned 0", "aligned 1", "wgmma accumulator", threads=128),
    case("wgmma input register", WGMMA, "%r17, %r12", "%r12, %r17", "wgmma input register", threads=128),
    case(
        "wgmma fence after the accumulator changes",
        f"{WGMMA} add.f32 %r8, %r8, %r8; wgmma.fence.aligned.sync;"
        f"{PRODUCT} {{%r8, %r9, %r10, %r11}}, %d2, %d2, 1, 1, 1, 0, 0;",
        "wgmma.fence.aligned.sync;",
        "",
        "missing wgmma.fence",
        threads=128,
    ),
    case("wgmma fence", WGMMA, "wgmma.fence.sync.aligned;", "", "missing wgmma.fence", threads=128),
    case(
        "barrier skipped by lanes",
        "setp.lt.u32 %p0, %r0, 64; @%p0 bar.sync 0;",
        "64",
        "48",
        r"divergent barrier.*thread \(48, 0, 0\)",
    ),
    case(
        "exemption: threads that end before a barrier",
        "setp.ge.u32 %p0, %r0, 48; @%p0 bra end; bar.sync 0; after: st.global.b32 [%d1], 1; end:",
        "bra end",
        "bra after",
        "divergent barrier",
    ),
    case(
        "two barriers",
        "setp.lt.u32 %p0, %r0, 64; @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;",
        "64",
        "32",
        "divergent barrier: warps",
    ),
    case(
        "exemption: barriers that are not aligned",
        "setp.lt.u32 %p0, %r0, 7; @%p0 bra other; barrier.sync 0; ret; other: barrier.sync 0;",
        "barrier.sync",
        "bar.sync",
        "divergent barrier",
    ),
    case(
        "shuffle with absent lanes",
        "setp.lt.u32 %p0, %r0, 16; @%p0 shfl.sync.bfly.b32 %r4, %r0, 1, 31, 0xffff;",
        "0xffff",
        "-1",
        "divergent warp",
    ),
    case("barrier count", "bar.sync 1, 64;", "64", "96", "deadlock: every warp waits"),
    case("flag never set", HANDOVER, "4000], 0;", "4000], 1;", "deadlock.*spins", grid=2),
    case(
        "no release", HANDOVER, "atom.release", "atom.relaxed", "no release and acquire", grid=2, races=True
    ),
    case("no acquire", HANDOVER, "ld.acquire", "ld.relaxed", "no release and acquire", grid=2, races=True),
    case("release too early", HANDOVER, "bar.sync 0;", "", "global-memory race", grid=2, races=True),
    case(
        "global race in a program",
        "st.global.b32 [%d1], 5; bar.sync 0; ld.global.b32 %r4, [%d0];",
        "bar.sync 0;",
        "",
        "global-memory race.*no barrier",
        races=True,
    ),
    case(
        "exemption: programs store one value",
        "st.global.b32 [%d1], 5;",
        "5",
        "%r1",
        r"global-memory race.*program \(1, 0, 0\).*program \(0, 0, 0\)",
        grid=2,
        races=True,
    ),
    case("one lane's release", BY_LANES, "bar.warp.sync 3;", "", "race", threads=2, **TWO_PROGRAMS),
    case("one lane's acquire", BY_LANES, "bar.warp.sync 0x3;", "", "race", threads=2, **TWO_PROGRAMS),
    case("release in a program's scope", HANDOVER, "release.gpu", "release.cta", "race", **TWO_PROGRAMS),
    case("acquire in a program's scope", HANDOVER, "acquire.gpu", "acquire.cta", "race", **TWO_PROGRAMS),
    case(
        "atomics in a program's scope",
        "red.gpu.global.add.u32 [%d0], 1;",
        "gpu",
        "cta",
        "race",
        **TWO_PROGRAMS,
    ),
    *(
        case(name, BY_FENCES, old, new, "no release and acquire", threads=1, **TWO_PROGRAMS)
        for name, old, new in [
            ("volatile acquires nothing", "fence.acquire.gpu;", ""),
            ("a fence that only releases", "fence.acquire", "fence.release"),
            ("a fence that only acquires", "fence.release", "fence.acquire"),
            ("a releasing fence's scope", "release.gpu", "release.cta"),
            ("an acquiring fence's scope", "acquire.gpu", "acquire.cta"),
        ]
    ),
    case(
        "a store ends a release sequence",
        RELAYED,
        "atom.relaxed.gpu.global.exch.b32 %r4,",
        "st.relaxed.gpu.global.b32",
        "no release and acquire",
        threads=1,
        grid=3,
        races=True,
    ),
    case(
        "red acquires nothing",
        """
        setp.eq.u32 %p0, %r1, 0; @%p0 st.global.b32 [%d0], 7;
        @%p0 st.release.gpu.global.b32 [%d0+8], 0; @%p0 ret;
        atom.global.add.u32 %r4, [%d0+8], 0; fence.acq_rel.gpu; ld.global.b32 %r5, [%d0];
        """,
        "atom.global.add.u32 %r4,",
        "red.global.add.u32",
        "no release and acquire",
        threads=1,
        **TWO_PROGRAMS,
    ),
    case(
        "a warp's barrier orders only its members",
        "setp.ge.u32 %p0, %r0, 16; selp.b32 %r6, 0xffff0000, 0xffff, %p0; st.shared.b32 [%r3], %r0;"
        "bar.warp.sync %r6; xor.b32 %r4, %r3, 32; ld.shared.b32 %r5, [%r4];",
        "%r3, 32",
        "%r3, 64",
        "shared-memory race",
        threads=32,
    ),
    case(
        "one lane's arrival",
        f"{MBARRIER} st.shared.b32 [%r3], %r0; bar.warp.sync -1;"
        f"@%p0 mbarrier.arrive.shared.b64 _, [tile+2048]; {WAIT} ld.shared.b32 %r4, [tile+20];",
        "bar.warp.sync -1;",
        "",
        "shared-memory race",
    ),
    *(
        case(
            f"the read by warp {late} of eight",
            f"st.shared.b32 [%r3], 0; bar.sync 0; ld.shared.b32 %r4, [tile]; shr.u32 %r5, %r0, 5; {FIRST}"
            f"setp.eq.u32 %p1, %r5, {late}; @%p1 bar.arrive 1, 256; @%p1 ret; bar.sync 1, 256;"
            "@%p0 st.shared.b32 [tile], 1;",
            "@%p1 bar.arrive 1, 256; @%p1 ret; bar.sync 1, 256;",
            "@%p1 ret; bar.sync 1, 224;",
            rf"another thread's read.*by program \(0, 0, 0\), thread \({32 * late},",
            threads=256,
        )
        for late in range(1, 8)
    ),
    case(
        "a race that stores the value that is there",
        f"{FIRST} @%p0 st.shared.b32 [tile], 0; bar.sync 0; setp.eq.u32 %p1, %r0, 40;"
        "@%p1 st.shared.b32 [tile], 0;",
        "bar.sync 0;",
        "",
        "shared-memory race: a write",
    ),
    case(
        "an atomic after another program's plain store",
        f"{HANDOVER} red.global.add.u32 [%d1], 1;".replace("ld.global.b32 %r5, [%d1];", "").replace(
            "7; bar.sync 0;", "7; red.global.add.u32 [%d1], 1; bar.sync 0;"
        ),
        "ld.acquire",
        "ld.relaxed",
        r"no release and acquire.*st\.global",
        **TWO_PROGRAMS,
    ),
    case(
        "the read-only cache",
        "st.global.b32 [%d1], 5; ld.global.nc.b32 %r4, [%d1+512];",
        "+512",
        "",
        "reads it by ld.global.nc",
        races=True,
    ),
    case(
        "cp.async's source",
        "cp.async.ca.shared.global [%r3], [%d1], 4; cp.async.wait_all; st.global.b32 [%d1], -1;",
        "cp.async.wait_all;",
        "",
        r"\(cp.async.wait_group.*of global memory",
        races=True,
    ),
    case(
        "TMA load's source",
        f"{MBARRIER} {BULK_LOAD} bar.sync 0; {WAIT} st.global.b32 [%d1], -1;",
        WAIT,
        "",
        r"\(mbarrier.try_wait.*of global memory",
        races=True,
    ),
    case(
        "TMA store's result",
        f"{FILL_AND_STORE} {STORE_WAIT} cp.async.bulk.wait_group 0; bar.sync 0; ld.global.b32 %r4, [%d1];",
        "cp.async.bulk.wait_group 0;",
        "",
        r"asynchronous result before the wait \(cp.async.bulk.*of global memory",
        races=True,
    ),
    case(
        "TMA load of what was stored",
        f"st.global.b32 [%d1], 5; fence.proxy.async.global; {MBARRIER} {BULK_LOAD} {WAIT}",
        "async.global",
        "async.shared::cta",
        "missing proxy fence.*reads global memory",
        races=True,
    ),
    case(
        "TMA load at the end", f"{MBARRIER} {BULK_LOAD} {WAIT}", WAIT, "", r"ends before the wait \(mbarrier"
    ),
    case(
        "mbarrier invalidated under a copy",
        f"{MBARRIER} {BULK_LOAD} {WAIT} bar.sync 0; @%p0 mbarrier.inval.shared.b64 [tile+2048];",
        WAIT,
        "",
        "reuse of an asynchronous operation's buffer",
    ),
    case(
        "TMA load after a read", f"{READ_TILE} {FENCE} bar.sync 0; {REFILL}", FENCE, "", "since it was read"
    ),
    case(
        "TMA load after a write",
        f"st.shared.b32 [%r3], 1; {FENCE} {MBARRIER} {BULK_LOAD} {WAIT}",
        FENCE,
        "",
        "missing proxy fence.*writes shared memory.*since it was written",
    ),
    case(
        "exemption: a buffer that was read is handed back through an mbarrier",
        f"{READ_TILE} {HAND_BACK} {REFILL}",
        "ld.shared.b32 %r4, [%r3];",
        "st.shared.b32 [%r3], 1;",
        "missing proxy fence.*since it was written",
    ),
    case(
        "exemption: only if a barrier comes between the read and the arrival",
        f"{MBARRIER.replace('bar.sync 0', '@%p0 mbarrier.init.shared.b64 [tile+2056], 64; bar.sync 0')}"
        f"{BULK_LOAD} {WAIT} ld.shared.b32 %r4, [%r3]; bar.sync 1; mbarrier.arrive.shared.b64 _, [tile+2056];"
        f"{WAIT.replace('again', 'empty').replace('2048', '2056')} {REFILL}",
        "bar.sync 1;",
        "bar.warp.sync -1;",
        "missing proxy fence.*since it was read",
    ),
    case(
        "each warp waits for its own part of a wgmma",
        f"{WGMMA} bar.sync 1; {FIRST} @%p0 st.shared.b32 [tile], 1;",
        "bar.sync 1;",
        "",
        r"buffer before the wait \(wgmma",
        threads=128,
    ),
    case(
        "wgmma fence before the accumulator changes",
        f"{WGMMA} add.f32 %r8, %r8, %r8; wgmma.fence.aligned.sync;"
        f"{PRODUCT} {{%r8, %r9, %r10, %r11}}, %d2, %d2, 1, 1, 1, 0, 0;",
        "add.f32 %r8, %r8, %r8; wgmma.fence.aligned.sync;",
        "wgmma.fence.aligned.sync; add.f32 %r8, %r8, %r8;",
        "missing wgmma.fence",
        threads=128,
    ),
    case("trap", "setp.eq.u32 %p0, %r0, 64; @%p0 trap;", "64", "63", r"trap.*thread \(63, 0, 0\)"),
]


@pytest.mark.parametrize(("body", "old", "new", "report", "options"), CASES)
def test_one_edit_is_reported(body, old, new, report, options):
    run_snippet(body, **options)
    assert old in body
    with pytest.raises(Reported, match="(?s)" + report):
        run_snippet(body.replace(old, new), **options)


@pytest.mark.parametrize("order", ["reverse", "random:1", "random:2"])
def test_a_fault_is_found_in_every_order(order):
    for each in CASES:
        body, old, new, _, options = each.values
        if each.id == "red acquires nothing":
            continue  # It has no spin, since a red gives no value to spin on.
        run_snippet(body, **options, order=order)
        with pytest.raises(Reported, match=f"in the order {order}"):
            run_snippet(body.replace(old, new), **options, order=order)


def test_a_report_gives_both_lines_programs_and_threads():
    body = """
        setp.eq.u32 %p0, %r1, 2; @!%p0 ret; setp.eq.u32 %p0, %r0, 5; setp.eq.u32 %p1, %r0, 40;
        @%p0 st.shared.b32 [tile+8], 1;
        @%p1 ld.shared.b32 %r4, [tile+8];
    """
    with pytest.raises(Reported) as caught:
        run_snippet(body, grid=3)
    assert re.sub(r"line \d+", "line N", str(caught.value)).splitlines()[1:] == [
        "  in kernel snippet, program (2, 0, 0), thread (40, 0, 0)",
        "  at /kernels/snippet.py:3",
        "  PTX line N: ld.shared.b32",
        "the earlier write was by program (2, 0, 0), thread (5, 0, 0)",
        "  at /kernels/snippet.py:2",
        "  PTX line N: st.shared.b32",
    ]


def test_global_races_are_checked_only_on_request():
    assert run_snippet("st.global.b32 [%d1], %r1;", grid=2)[5] == 1


def test_freed_memory_and_host_pointers():
    with loaded(ptx_of("ld.global.b32 %r4, [%d0];")) as module:
        address = call(driver.cuMemAlloc, 64)
        launch(module, "snippet", 1, 1, np.uint64(int(address)))
        call(driver.cuMemFree, address)
        with pytest.raises(Reported, match="use after free"):
            launch(module, "snippet", 1, 1, np.uint64(int(address)))
    host = np.zeros(4)
    with pytest.raises(Reported, match="host pointer"):
        run_snippet("ld.global.b32 %r4, [%d0];", data=np.uint64(host.ctypes.data))


@pytest.mark.parametrize(("programs", "fits"), [(264, True), (265, False)])
def test_programs_wait_for_each_other_only_if_they_fit_the_device(programs, fits):
    body = f"""
        {FIRST} @!%p0 ret; red.global.add.u32 [%d0], 1;
        again: ld.volatile.global.u32 %r4, [%d0]; setp.lt.u32 %p1, %r4, {programs}; @%p1 bra again;
    """
    if fits:
        assert run_snippet(body, 1024, programs)[0] == programs
    else:
        with pytest.raises(Reported, match="all 264 programs that fit"):
            run_snippet(body, 1024, programs)


def matmul_case(arch, **options):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 192, 192)).astype(np.float16)
    arguments = a, b, np.zeros((192, 192), np.float32), 192, 192, 192
    sizes = {"BM": 64, "BN": 64, "BK": 32, "TA": False, "TB": False}
    return with_triton(kernels.matmul, arch, *arguments, **sizes, **options), arguments


def tma_case():
    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 192, 192)).astype(np.float16)
    arguments = TensorMap(a, (64, 32)), TensorMap(b, (32, 64)), TensorMap(c, (64, 64)), 192
    return with_triton(kernels.matmul_tma, "sm_90", *arguments, TB=False), arguments


def own_maps_case():
    x = np.ones((2, 21, 80), np.float32)
    arguments = x, np.zeros_like(x), *x.shape
    return with_triton(kernels.shift_with_own_maps, "sm_90", *arguments, ROWS=16, COLUMNS=32), arguments


@pytest.mark.parametrize(
    ("make", "old", "new", "report"),
    [
        (lambda: matmul_case("sm_80"), r"bar\.sync\s+0;", "", "shared-memory race|unwritten"),
        (lambda: matmul_case("sm_80"), r"wait_group\s+2;", "wait_group 3;", "asynchronous result"),
        (lambda: matmul_case("sm_90"), r"fence\.proxy\.async\S+;", "", "missing proxy fence"),
        (lambda: matmul_case("sm_90", num_stages=1), r"fence\.proxy\.async\S+;", "", "missing proxy fence"),
        (lambda: matmul_case("sm_90"), r"aligned 1;", "aligned 2;", r"buffer before the wait \(wgmma"),
        (lambda: matmul_case("sm_90"), r"aligned 0;", "aligned 1;", r"wgmma\.wait_group"),
        (tma_case, r"mbarrier\.try_wait\S+ (\w+),.*;", r"mov.pred \1, 1;", "asynchronous result"),
        (tma_case, r"aligned 1;", "aligned 2;", r"buffer before the wait \(wgmma"),
        (tma_case, r"cp\.async\.bulk\.wait_group\s+0;", "", "ends before the wait"),
        (own_maps_case, r"(@\S+ )?fence\.proxy\.tensormap.*;", "", "fence.proxy.tensormap"),
    ],
)
def test_an_edit_to_tritons_ptx_is_reported(make, old, new, report):
    kernel, arguments = make()
    kernel(1, *arguments)
    with pytest.raises(Reported, match=rf"(?s)({report}).*triton_kernels\.py:\d+"):
        kernel.edited(re.sub(old, new, kernel.ptx))(1, *arguments)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_deleting_any_one_barrier_is_reported(arch):
    """With one stage and two warpgroups, every barrier orders something."""
    kernel, arguments = matmul_case(arch, num_stages=1, num_warps=8)
    barriers = list(re.finditer(r"bar\.sync\s+0;", kernel.ptx))
    assert len(barriers) >= 3
    for barrier in barriers:
        with pytest.raises(Reported, match=r"race|unwritten|before the wait"):
            kernel.edited(kernel.ptx[: barrier.start()] + kernel.ptx[barrier.end() :])(1, *arguments)
