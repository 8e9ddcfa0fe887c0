"""A dependent launch is checked as if it had started as early as it may."""

import contextlib

import numpy as np
import pytest
from cuda.bindings import driver

from sim.blackwell_kernels import add_one_after
from sim.device import Reported, call, configuration, loaded
from sim.peers import with_triton
from sim.snippets import ptx_of

WAIT, RELEASE = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
READ, WRITE = "ld.global.b32 %r4, [%d1];", "st.global.b32 [%d1], 1;"


def run_in_turn(kernels, between=None, dependent=True, graph=False):
    """Each of `kernels` is PTX, its name, and where in one array its pointers point. Gives the array."""
    data = np.zeros(1024, np.int32)
    with loaded(ptx_of("")), contextlib.ExitStack() as cleanup:
        stream, address = call(driver.cuStreamCreate, 0), call(driver.cuMemAlloc, data.nbytes)
        cleanup.callback(driver.cuStreamDestroy, stream)
        cleanup.callback(driver.cuMemFree, address)
        call(driver.cuMemcpyHtoD, address, data.ctypes.data, data.nbytes)
        if graph:
            call(
                driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
        for ptx, name, offsets in kernels:
            module = call(driver.cuModuleLoadData, ptx.encode() + b"\0")
            values = np.array([int(address) + 4 * offset for offset in offsets], np.uint64)
            pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
            config = configuration(1, 128, dependent=dependent, stream=stream)
            function = call(driver.cuModuleGetFunction, module, name.encode())
            call(driver.cuLaunchKernelEx, config, function, pointers.ctypes.data, 0)
            cleanup.callback(driver.cuModuleUnload, module)
            if between:
                call(between)
        if graph:
            replay = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, stream), 0)
            call(driver.cuGraphLaunch, replay, stream)
        call(driver.cuMemcpyDtoH, data.ctypes.data, address, data.nbytes)
    return data


def snippets(*bodies):
    return [(ptx_of(body), "snippet", [0]) for body in bodies]


@pytest.mark.parametrize("graph", [False, True])
def test_tritons_kernels_need_their_wait(graph):
    def chain(waits):
        ptx = with_triton(add_one_after, "sm_90", *np.zeros((2, 1), np.int32), N=128, WAITS=waits).ptx
        return [(ptx, "add_one_after", [at, at + 128, 0, 0]) for at in (0, 128, 256)]

    assert (run_in_turn(chain(True), graph=graph)[384:512] == 3).all()
    with pytest.raises(
        Reported, match=r"(?s)a read .* before griddepcontrol.wait.*writes it.*was in kernel add_one"
    ):
        run_in_turn(chain(False), graph=graph)


@pytest.mark.parametrize(
    ("good", "bad", "report"),
    [
        ([READ, READ], [READ, WRITE], "a write.*the launch ahead reads it"),
        ([WRITE, WAIT + WRITE], [WRITE, WRITE + WAIT], "a write.*the launch ahead writes it"),
        ([WRITE, READ.replace("]", "+512]")], [WRITE, READ.replace("]", "+508]")], "a read"),
        ([WRITE, WAIT + READ], [WRITE, WAIT + READ.replace("global", "global.nc")], "is by ld.global.nc"),
        (
            [WRITE, f"setp.eq.u32 %p0, %r0, 0; @%p0 {WAIT} bar.sync 0; {READ}"],
            [WRITE, f"setp.eq.u32 %p0, %r0, 0; @%p0 {WAIT} {READ}"],
            "a read",
        ),
        # The third may overlap the first, if the second lets it start before its own wait.
        ([WRITE, WAIT + RELEASE, READ], [WRITE, RELEASE + WAIT, READ], "a read"),
        ([WRITE, WAIT, READ], [WRITE, "", READ], "a read"),
    ],
)
def test_what_may_come_before_the_wait(good, bad, report):
    run_in_turn(snippets(*good))
    with pytest.raises(Reported, match=f"dependent-launch race.*{report}"):
        run_in_turn(snippets(*bad))
    run_in_turn(snippets(*bad), dependent=False)
    run_in_turn(snippets(*bad), between=driver.cuCtxSynchronize)
