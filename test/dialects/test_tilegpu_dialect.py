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
!matrix = !tilegpu.tmem<tensor<64x2xf32>>
func.func @f(%wide: !wide, %tall: !tall, %line: !line, %tile: !tile, %sum: !sum, %i: i32, %map: i64, %on: i1,
    %b: tensor<4x2xf16>, %ints: tensor<4x2xi8>, %pointers: tensor<2x4x!tile.ptr<f16>>,
    %mask: tensor<2x4xi1>, %view: !tile.view<tensor<8x8xf16>>) {
"""
ROWS = "%rows = arith.constant dense<0> : tensor<4xi32>\n"
SCALED = (
    "%0 = tilegpu.scaled_mma %tile by %tile, {b} by %sum, %sum {{warps = array<i64: 1, 1>}}"
    " : !tile by !tile, {type} by !sum -> !sum"
)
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
  %8 = tilegpu.wait_dots 0, %7 : !sum reading %tall : !tall
  %9 = tilegpu.scratch 16
  tilegpu.put %tile to %9 {offsets = array<i64: 1, 2, 0>, rounds = 4, round = 0} : !tile
  %10 = tilegpu.get %9 after %tile {offsets = array<i64: 1, 2, 0>, rounds = 4, round = 4} : !tile
  tilegpu.spill %tile to %9 {strides = array<i64: 4, 1>, start = 0} : !tile
  %11 = tilegpu.fetch %9 {strides = array<i64: 4, 1>, start = 0} : !tile
  %12 = tilegpu.suits_tma %5[%i, %i], %wide : !wide
  tilegpu.load_block %5[%i, %i], %wide : !wide
  tilegpu.mbarrier_arrive %line : !line
  %13 = tilegpu.alloc 1 : !matrix
  %14 = tilegpu.tmem_load %13 : !matrix -> tensor<64x2xf32>
  tilegpu.tmem_store %13, %14 : !matrix, tensor<64x2xf32>
  %block = tilegpu.block_id 2
  %parts:2 = tilegpu.collect %tile : !tile -> !tile, !tile
"""
MATRIX = "%m = tilegpu.alloc 1 : !matrix\n"
SCRATCH = "%s = tilegpu.scratch 16\n"
LEFT = "{ ^body(%x: f16, %y: f16): tilegpu.yield %x : f16 }"
ALONG = "axis = 1, reverse = false"
IDLE = "{ tilegpu.yield }"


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
            f"tilegpu.commit {{x = #tilegpu.linear<registers = [[1, 0]], lanes = {LANES}, warps = []>}}",
            "one length",
        ),
        ("tilegpu.commit {x = #tilegpu.shared<offsets = [[-1]]>}", "list of coordinates"),
        ("%0 = tilegpu.alloc 1 : !tilegpu.buffer<tensor<4x4xf16, #rows>>", "spans its tile"),
        ("%0 = tilegpu.alloc 1 : !tilegpu.buffer<tensor<2x4xf16>>", "needs a shared layout"),
        ("%0 = tilegpu.alloc 0 : !wide", "positive"),
        ("%0 = tilegpu.convert %tile : !tile -> tensor<2x4xf16>", "linear layouts that span"),
        ("%0 = tilegpu.convert %tile : !tile -> tensor<2x4xf32, #lanes>", "one shape and element type"),
        ("%0 = tilegpu.transpose %wide : !wide -> !wide", "one shape and element type"),
        ("%0 = tilegpu.transpose %line : !line -> !line", "at least two axes"),
        ("%0 = tilegpu.squeeze %wide : !wide -> !tall", "one shape and element type"),
        ("%0 = tilegpu.rearrange %wide : !wide -> !line", "as many elements"),
        ("%0 = tilegpu.read_line %wide[%i] : !wide -> !tile", "one shape and element type"),
        (ROWS + "tilegpu.tma_store %map[%rows, %i : tensor<4xi32>], %wide : !wide", "an entry for each row"),
        (SCALED.format(b="%b", type="tensor<4x2xf16>"), "of one type"),
        (SCALED.format(b="%ints", type="tensor<4x2xi8>"), "expects shapes"),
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
        ("%0 = tilegpu.suits_tma %map[%i], %wide : !wide", "one offset for each axis"),
        ("tilegpu.load_block %map[%i], %wide : !wide", "one offset for each axis"),
        ("%0 = tilegpu.flip %tile, 8 : !tile", "powers of two"),
        ("%0 = tilegpu.scratch 0", "positive"),
        ("%0 = tilegpu.collect %i, %i : i32, i32 -> i32", "a result for each"),
        ("%0:2 = tilegpu.collect %i : i32 -> i32, i64", "its source's type"),
        (
            SCRATCH + "tilegpu.put %tile to %s {offsets = array<i64: 1>, rounds = 0, round = 0} : !tile",
            "each bit",
        ),
        (
            SCRATCH + "%0 = tilegpu.get %s {offsets = array<i64>, rounds = 1, round = 2} : f16",
            "within the mask",
        ),
        (SCRATCH + "tilegpu.spill %tile to %s {strides = array<i64: 1>, start = 0} : !tile", "one stride"),
        (SCRATCH + "%0 = tilegpu.fetch %s {strides = array<i64: 1>, start = 0} : !tile", "one stride"),
        (
            SCRATCH + "%at = tile.arange 0 : tensor<2xi32>\n"
            "%0 = tilegpu.fetch %s[%at : tensor<2xi32>]"
            " {strides = array<i64: 1>, start = 0} : tensor<2xf16>",
            "an axis and a last index",
        ),
        (
            f"%0 = tilegpu.scan_across %tile {{{ALONG}}} : !tile -> !tile {LEFT}",
            r"2 source\(s\) for each result",
        ),
        (
            f"%0 = tilegpu.fold %sum {{axis = 2, reverse = false, bits = array<i64>}} : !sum -> !sum {LEFT}",
            "an axis of its sources",
        ),
        (
            f"%0 = tilegpu.fold %sum {{{ALONG}, bits = array<i64>}} : !sum -> !sum {LEFT}",
            "a combiner from each",
        ),
        (f"tilegpu.partition 4 {IDLE}\n tilegpu.commit", "among the last ops"),
        (f"tilegpu.partition 3 {IDLE}", "power of two"),
        ("tilegpu.partition 4 { tilegpu.yield %i : i32 }", "yields nothing"),
        (f"%0 = tile.arange 0 : tensor<2xi32>\n tilegpu.partition 4 {IDLE}", "no tile outside"),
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
        ("%0 = tilegpu.alloc 1 : !tilegpu.tmem<tensor<32x8xf32>>", "more than 32 rows"),
        (MATRIX + "%0 = tilegpu.tmem_load %m : !matrix -> !sum", "one shape"),
        (MATRIX + "tilegpu.tmem_store %m, %sum : !matrix, !sum", "one shape"),
        (MATRIX + "tilegpu.tc_mma %wide, %tall, %m, %on : !wide, !tall -> !matrix", "tc_mma"),
    ],
)
def test_refuses(body, complaint):
    with pytest.raises(CompilationError, match=complaint):
        parse(body)
