"""What `tegula explain` says a kernel spends, against the simulator's counters and its driver."""

import linecache
from collections import Counter

import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples import matmul
from examples.serving import PROBLEMS
from kernel_tools.launching import hooked
from tegula import cuda, hooks, ir, sim
from tegula.backends.nvidia.architectures import ARCHITECTURES
from tegula.backends.nvidia.costs import costs_of, occupancy_of
from tegula.backends.nvidia.occupancy import REGISTERS, SHARED_MEMORY, Occupancy
from tegula.cli import main

pytestmark = pytest.mark.simulator


@pytest.fixture(params=["sm_80", "sm_90"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    sim.activate(request.param)
    return request.param


def costs(kernel, kind):
    return [cost for cost in costs_of(kernel.metadata, kernel.asm["tilegpu"]) if cost.kind == kind]


def source_of(cost):
    return linecache.getline(cost.file, cost.line)


@tegula.jit
def turn_kernel(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.trans(tl.load(x + at)))


def without_swizzles(stages, target, options):
    """Lays the tiles of every exchange out row by row."""
    usual = stages["tilegpu"]

    def stage(module, metadata):
        module = usual(module, metadata)
        for op in ir.find(ir.kernel_of(module), ir.ByRounds):
            ir.set_attribute(op, "offsets", [1 << bit for bit in range(len(op.offsets))])
        return module

    stages["tilegpu"] = stage


def counted_by_line(launches):
    (kernel,) = sim.Profile(launches).kernels.values()
    return +Counter({at.line: counts.bank_conflicts for at, counts in kernel.lines.items()})


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_bank_conflicts_are_those_that_the_simulator_counts(arch, rng, dtype):
    x, out = rng.integers(99, size=(2, 64, 64)).astype(dtype)
    with hooked(hooks.edit_stages, without_swizzles), sim.recording() as launches:
        kernel = turn_kernel[(1,)](x, out, 64)
    np.testing.assert_array_equal(out, x.T)
    predicted = {cost.line: cost.amount for cost in costs(kernel, "bank conflicts")}
    assert predicted and predicted == counted_by_line(launches)

    with sim.recording() as launches:
        kernel = turn_kernel[(1,)](x, out, 64)
    assert {cost.line: cost.amount for cost in costs(kernel, "bank conflicts")} == counted_by_line(launches)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paged_decode_fp8", "w4_gptq_16", "w4_awq_128", "merge_splits"])
def test_the_lines_with_conflicts_are_the_simulators(arch, rng, name):
    problem = PROBLEMS[name](rng, False)
    with sim.recording() as launches:
        kernel = problem.kernel[problem.grid](*problem.arguments, **problem.options)
    assert {cost.line for cost in costs(kernel, "bank conflicts")} == counted_by_line(launches).keys()


@tegula.jit
def rows_kernel(x, out, rows):
    for row in range(rows):
        values = tl.load(x + row * 1024 + tl.arange(0, 1024))
        tl.store(out + row, tl.sum(values))


def test_barriers_in_a_loop_are_those_that_each_iteration_waits_at(arch):
    arrivals = []
    for rows in (5, 6):
        with sim.recording() as launches:
            kernel = rows_kernel[(1,)](np.ones(6 * 1024, np.float32), np.ones(6, np.float32), rows)
        arrivals.append(sim.Profile(launches).total.barriers)
    (cost,) = costs(kernel, "barriers in a loop")
    assert 4 * cost.amount == arrivals[1] - arrivals[0]
    assert "for row" in source_of(cost) and f"between warps at line {cost.line + 2}" in cost.reason


@tegula.jit
def seldom_kernel(x, out, rows):
    for row in range(rows):
        values = tl.load(x + row * 1024 + tl.arange(0, 1024))
        total = tl.sum(values)
        if total < 0:
            total = tl.max(values - tl.min(values + tl.sum(values * values)))
        tl.store(out + row, total)


def test_what_only_a_branch_costs_comes_last(arch):
    kernel = seldom_kernel[(1,)](np.ones(2048, np.float32), np.ones(2, np.float32), 2)
    always, seldom = costs(kernel, "barriers in a loop")
    assert always.amount < seldom.amount
    assert always.reason.startswith("every iteration") and "takes its branches" in seldom.reason


@tegula.jit
def scanned_product_kernel(a, b, out, steps):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        right = tl.cumsum(tl.load(b + step * 4096 + at), 0).to(tl.float16)
        acc = tl.dot(tl.load(a + step * 4096 + at), right, acc)
    tl.store(out + at, acc)


def test_only_a_computed_operand_passes_through_registers(arch):
    a, b, out = (np.zeros((128, 64), np.float16) for _ in range(3))
    (cost,) = costs(scanned_product_kernel[(1,)](a, b, out, 2), "operand through registers")
    assert "tl.dot" in source_of(cost) and cost.reason.endswith(f"computed at line {cost.line - 1}")
    assert not costs(matmul.matmul(a, b[:64], out, (64, 64, 32)), "operand through registers")


@pytest.mark.parametrize(
    ("block", "stages", "limit", "line"),
    [((128, 128, 32), 2, REGISTERS, "tl.dot"), ((32, 64, 128), 5, SHARED_MEMORY, "tl.load(b_ptrs")],
)
def test_low_occupancy_names_its_limit_at_the_line_that_uses_most(arch, block, stages, limit, line):
    a, b, out = (np.zeros((128, 128), np.float16) for _ in range(3))
    kernel = matmul.matmul(a, b, out, block, num_stages=stages)
    occupancy, (cost,) = occupancy_of(kernel.metadata), costs(kernel, "low occupancy")
    assert occupancy.limits == [limit] and limit in cost.reason and line in source_of(cost)

    if limit == SHARED_MEMORY:  # The simulator runs PTX, so its driver knows no count of registers.
        function = cuda.load_module(kernel.asm["ptx"]).get_function(kernel.name)
        assert function.active_blocks_per_multiprocessor(128, kernel.metadata.shared) == occupancy.blocks


@pytest.mark.parametrize(
    ("warps", "registers", "blocks"), [(4, 32, 16), (4, 33, 12), (4, 169, 2), (1, 96, 20)]
)
def test_each_scheduler_gives_out_its_own_registers_in_eights(warps, registers, blocks):
    assert Occupancy(ARCHITECTURES[90], warps, registers, 0).blocks == blocks


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=lambda each: str(each.sm))
@pytest.mark.parametrize(("resource", "field"), [(REGISTERS, "registers"), (SHARED_MEMORY, "shared")])
def test_the_room_for_another_block_is_exact(architecture, resource, field):
    tight = Occupancy(architecture, 4, 16, 0)._replace(**{field: {"registers": 200, "shared": 60_000}[field]})
    room = tight.room_for_one_more(resource)
    assert tight._replace(**{field: room}).blocks > tight.blocks
    assert tight._replace(**{field: room + 1}).blocks == tight.blocks


SCRIPT = """
import numpy as np
from examples.matmul import matmul

matmul(*(np.zeros((128, 128), np.float16) for _ in range(3)), (128, 128, 16))
"""


def test_explain_lists_the_costs_of_a_kernel_with_no_remark(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "interpret")
    (script := tmp_path / "product.py").write_text(SCRIPT)
    assert main(["explain", "--arch", "sm_80", str(script)]) == 0
    first, *lines = capsys.readouterr().out.splitlines()
    assert first.endswith("of 64 warps, limited by registers")
    assert lines[:2] == ["  no fast path was missed", "  costs, roughly from the largest:"]
    assert [line.split(": ")[1] for line in lines[2:6:2]] == ["barriers in a loop", "low occupancy"]


@tegula.jit
def costly_kernel(x, out, n, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + at)
    values //= n
    tl.store(out + at, tl.trans(values) // 7)


def test_costs_without_dots_stand_at_their_lines(simulated):
    kernel = costly_kernel.specialize(np.int32, np.int32, 3, 64, maxnreg=24)
    found = {cost.kind: source_of(cost) for cost in costs_of(kernel.metadata, kernel.asm["tilegpu"])}
    assert next(iter(found)) == "integer division"
    assert "//= n" in found["integer division"]
    assert "tl.store" in found["tile changes threads"]
    assert "tl.load" in found["spilled registers"]
