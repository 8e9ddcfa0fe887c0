"""Warps that run different code: one partition loads rows, and hands them to another that sums them."""

import re

import numpy as np
import pytest

import tegula
from tegula.compiler import IRSource
from tegula.errors import CompilationError, OutOfResources

WIDTH = 512
KERNEL = """
#plain = #tilegpu.shared<offsets = [[1], [2], [4], [8], [16], [32], [64], [128], [256]]>
!row = !tilegpu.buffer<tensor<512xf32, #plain>>
!flag = !tilegpu.buffer<tensor<1xi64, #tilegpu.shared<offsets = []>>>
func.func @relay(%x: !tile.ptr<f32> {tile.divisibility = 16, tile.alias_group = 1},
    %sums: !tile.ptr<f32> {tile.alias_group = 2}, %rows: i32) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %width = arith.constant 512 : i32
  %row = tilegpu.alloc 1 : !row
  %full = tilegpu.alloc 1 : !flag
  %empty = tilegpu.alloc 1 : !flag
  tilegpu.mbarrier_init %full, 1 : !flag
  tilegpu.mbarrier_init %empty, 1 : !flag
  tilegpu.partition PRODUCER {
    scf.for %i = %zero to %rows step %one : i32 {
      %start = arith.muli %i, %width : i32
      %first = tile.addptr %x, %start : !tile.ptr<f32>, i32
      %bases = tile.splat %first : !tile.ptr<f32> -> tensor<512x!tile.ptr<f32>>
      %steps = tile.arange 0 : tensor<512xi32>
      %at = tile.addptr %bases, %steps : tensor<512x!tile.ptr<f32>>, tensor<512xi32>
      %values = tile.load %at : tensor<512x!tile.ptr<f32>>
      %phase = arith.andi %i, %one : i32
      %before = arith.xori %phase, %one : i32
      tilegpu.mbarrier_wait %empty, %before : !flag
      tilegpu.write %row, %values : !row, tensor<512xf32>
      tilegpu.mbarrier_arrive %full : !flag
    }
    tilegpu.yield
  }
  tilegpu.partition CONSUMER {
    scf.for %i = %zero to %rows step %one : i32 {
      %phase = arith.andi %i, %one : i32
      tilegpu.mbarrier_wait %full, %phase : !flag
      %values = tilegpu.read %row [0] : !row -> tensor<512xf32>
      tilegpu.mbarrier_arrive %empty : !flag
      %sum = tile.reduce %values {axis = 0} : tensor<512xf32> -> f32 {
      ^body(%a: f32, %b: f32):
        %c = arith.addf %a, %b : f32
        tile.yield %c : f32
      }
      %at = tile.addptr %sums, %i : !tile.ptr<f32>, i32
      tile.store %at, %sum : !tile.ptr<f32>
    }
    tilegpu.yield
  }
  return
}
"""


def own(warps, registers):
    return f"{warps} attributes {{registers = {registers}}}"


def build(producer, consumer, chip, text=KERNEL):
    text = text.replace("PRODUCER", str(producer)).replace("CONSUMER", str(consumer))
    return tegula.compile(IRSource("relay.tile", content=text), chip)


def check(kernel, rng):
    x, sums = rng.integers(-99, 99, (7, WIDTH)).astype(np.float32), np.zeros(7, np.float32)
    kernel[(1,)](x, sums, 7)
    np.testing.assert_array_equal(sums, x.sum(1))


@pytest.fixture
def hopper(gpu, monkeypatch):
    if gpu != "sm_90":
        pytest.skip("the arrivals and setmaxnreg are Hopper's")
    monkeypatch.setattr(tegula.settings, "target", "cuda")
    return "cuda:sm_90"


@pytest.mark.parametrize(("producer", "consumer"), [(1, 4), (4, 8), (2, 1)])
def test_each_partition_has_its_own_layouts_and_barriers(hopper, rng, producer, consumer):
    kernel = build(producer, consumer, hopper)
    check(kernel, rng)
    barriers = set(re.findall(r"bar\.sync\s+(\d+), (\d+)", kernel.asm["ptx"]))
    assert barriers == {("1", str(32 * producer)), ("2", str(32 * consumer))}


def test_one_partition_gives_registers_to_another(hopper, rng):
    kernel = build(own(4, 40), own(8, 232), hopper)
    check(kernel, rng)
    assert kernel.metadata.backend["registers"] == 168
    assert kernel.asm["sass"].count("USETMAXREG") == 2


@pytest.mark.parametrize(
    ("producer", "consumer", "chip", "error", "cause"),
    [
        (own(4, 48), own(8, 232), "cuda:sm_90", OutOfResources, "registers"),
        (own(4, 41), own(8, 200), "cuda:sm_90", CompilationError, "in eights"),
        (own(2, 40), 8, "cuda:sm_90", CompilationError, "aligned groups"),
        (own(4, 40), 8, "cuda:sm_107", CompilationError, "its own registers"),
        (32, 1, "cuda:sm_90", OutOfResources, "threads"),
    ],
)
def test_partitions_that_would_hang_or_not_launch_are_refused(producer, consumer, chip, error, cause):
    with pytest.raises(error, match=cause):
        build(producer, consumer, chip)
