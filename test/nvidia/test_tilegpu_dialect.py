"""Each rule of the tilegpu dialect refuses what breaks it."""

import pytest

from tegula import ir
from tegula.errors import CompilationError

HEADER = """
#lanes = #tilegpu.linear<registers = [], lanes = [[0, 1], [0, 2], [1, 0], [0, 0], [0, 0]], warps = []>
#rows = #tilegpu.shared<offsets = [[0, 1], [0, 2], [1, 0]]>
#columns = #tilegpu.shared<offsets = [[1, 0], [2, 0], [0, 1]]>
!wide = !tilegpu.buffer<tensor<2x4xf16, #rows>>
!tall = !tilegpu.buffer<tensor<4x2xf16, #columns>>
!line = !tilegpu.buffer<tensor<1xi64, #tilegpu.shared<offsets = []>>>
!tile = tensor<2x4xf16, #lanes>
!sum = tensor<2x2xf32>
func.func @f(%wide: !wide, %tall: !tall, %line: !line, %tile: !tile, %sum: !sum, %i: i32, %map: i64, %on: i1,
    %b: tensor<4x2xf16>, %ints: tensor<4x2xi8>, %pointers: tensor<2x4x!tile.ptr<f16>>,
    %mask: tensor<2x4xi1>, %view: !tile.view<tensor<8x8xf16>>) {
"""
LANES = "[[0], [0], [0], [0], [0]]"
VALID = """
  %0 = tilegpu.convert %tile : !tile -> !tile
  %1 = tilegpu.alloc 3 : !wide
  %2 = tilegpu.slot %1[%i] : !wide
  %3 = tilegpu.transpose %2 : !wide -> !tall
  tilegpu.write %2, %tile : !wide, !tile
  %4 = tilegpu.read %2 [0, 2] : !wide -> tensor<2x2xf16>
  tilegpu.copy %pointers if %mask to %wide : tensor<2x4x!tile.ptr<f16>>, !wide
  %5 = tilegpu.tensor_map %view {width = 16, padding = "zero"} : !tile.view<tensor<8x8xf16>>
  tilegpu.tma_load %5[%i, %i] if %on to %wide, %line : !wide, !line
  %6 = tilegpu.fma %wide, %tall, %sum : !wide, !tall -> !sum
  %7 = tilegpu.wgmma %tile, %tall, %sum {warps = array<i64: 4, 1>} : !tile, !tall -> !sum
  %8 = tilegpu.wait_products 0, %7 : !sum reading %tall : !tall
"""


def parse(body):
    with ir.context():
        return ir.print_module(ir.parse_module(f"{HEADER}{body}\n return }}"), locations=False)


def test_assembly_round_trips():
    text = parse(VALID)
    with ir.context():
        assert ir.print_module(ir.parse_module(text), locations=False) == text
    assert "#linear = #tilegpu.linear<" in text


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (
            "tilegpu.commit {x = #tilegpu.linear<registers = [], lanes = [[1]], warps = []>}",
            "five lane bases",
        ),
        (
            f"tilegpu.commit {{x = #tilegpu.linear<registers = [[1, 0]], lanes = {LANES}, warps = []>}}",
            "one length",
        ),
        ("tilegpu.commit {x = #tilegpu.shared<offsets = [[-1]]>}", "list of coordinates"),
        ("%0 = tilegpu.alloc 1 : !tilegpu.buffer<tensor<4x4xf16, #rows>>", "covers its tile"),
        ("%0 = tilegpu.alloc 1 : !tilegpu.buffer<tensor<2x4xf16>>", "needs a shared layout"),
        ("%0 = tilegpu.alloc 0 : !wide", "positive"),
        ("%0 = tilegpu.convert %tile : !tile -> tensor<2x4xf16>", "linear layouts that cover"),
        ("%0 = tilegpu.convert %tile : !tile -> tensor<2x4xf32, #lanes>", "one shape and element type"),
        ("%0 = tilegpu.transpose %wide : !wide -> !wide", "one shape and element type"),
        ("%0 = tilegpu.transpose %line : !line -> !line", "at least two axes"),
        ("%0 = tilegpu.squeeze %wide : !wide -> !tall", "one shape and element type"),
        ("tilegpu.write %tall, %tile : !tall, !tile", "one shape and element type"),
        ("%0 = tilegpu.read %wide [0, 0] : !wide -> tensor<2x4xf32>", "rank and element type"),
        ("%0 = tilegpu.read %wide [0] : !wide -> !tile", "one offset for each axis"),
        ("%0 = tilegpu.read %wide [0, 1] : !wide -> tensor<2x2xf16>", "aligned part inside"),
        ("%0 = tilegpu.read %wide [0, 4] : !wide -> tensor<2x2xf16>", "aligned part inside"),
        ("tilegpu.copy %pointers if %mask to %tall : tensor<2x4x!tile.ptr<f16>>, !tall", "one shape"),
        ("tilegpu.wait_copies -1, %wide : !wide", "non-negative"),
        ('tilegpu.sync {fence = "global"}', "one of shared, all"),
        (
            '%0 = tilegpu.tensor_map %view {width = 8, padding = "zero"} : !tile.view<tensor<8x8xf16>>',
            "width",
        ),
        ("tilegpu.tma_load %map[%i] if %on to %wide, %line : !wide, !line", "one offset for each axis"),
        ("tilegpu.tma_store %map[%i], %wide : !wide", "one offset for each axis"),
        ("tilegpu.mbarrier_init %line, 0 : !line", "positive"),
        ("%0 = tilegpu.fma %wide, %wide, %sum : !wide, !wide -> !sum", r"shapes \[m, k\]"),
        (
            "%0 = tilegpu.mma %tile, %ints, %sum {warps = array<i64: 1, 1>} : !tile, tensor<4x2xi8> -> !sum",
            "one element type",
        ),
        (
            "%0 = tilegpu.mma %tile, %b, %sum {warps = array<i64: 3, 1>} : !tile, tensor<4x2xf16> -> !sum",
            "power of two",
        ),
        (
            "%0 = tilegpu.wgmma %wide, %tall, %sum {warps = array<i64: 2, 2>} : !wide, !tall -> !sum",
            "four warps",
        ),
    ],
)
def test_refuses(body, complaint):
    with pytest.raises(CompilationError, match=complaint):
        parse(body)
