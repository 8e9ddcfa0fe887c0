"""Four-way int8 dots. A CPU without VNNI runs them with that one instruction spelt out."""

import dataclasses

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced
from tegula import ir
from tegula.backends import cpu
from tegula.backends.cpu import machine, microkernel
from tegula.backends.cpu.code import vector_type, width_of


def spelt_out(code, instruction, total, unsigned, signed):
    count = 4 * width_of(total)
    a, b = (code.bitcast(x, vector_type("i8", count)) for x in (unsigned, signed))
    products = code.op(ir.MulIOp, code.resize(a, "i32", signed=False), code.resize(b, "i32"))
    for first in range(4):
        total = code.add(total, code.shuffle(products, products, range(first, count, 4)))
    return total


def multiply(a, b, out, M, N, K, bk, bn):
    batch, rows, cols = (
        tl.arange(0, 2)[:, None, None],
        tl.arange(0, 21)[:, None],
        tl.program_id(0) * 40 + tl.arange(0, 40),
    )
    total = tl.full((2, 21, 40), 5, tl.int32)
    for first in range(0, K, 72):
        ks = first + tl.arange(0, 72)
        left = tl.load(a + batch * M * K + rows * K + ks, (rows < M) & (ks < K), 0)
        right = tl.load(b + batch * K * N + ks[:, None] * bk + cols * bn, (ks[:, None] < K) & (cols < N), 0)
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    tl.store(out + batch * M * N + rows * N + cols, total, (rows < M) & (cols < N))


@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize("left", [np.int8, np.uint8])
def test_each_pair_of_signs(monkeypatch, empty_cache, rng, left, right):
    if not machine.find_machine("").has_vnni:
        monkeypatch.setattr(machine.Machine, "has_vnni", True)
        monkeypatch.setattr(microkernel, "four_products", spelt_out)
    a, b = (
        rng.integers(0, 256, shape).astype(dtype)
        for shape, dtype in (((2, 19, 157), left), ((2, 157, 53), right))
    )
    stored, strides = (b, (53, 1)) if left == np.int8 else (b.transpose(0, 2, 1).copy(), (1, 157))
    out = np.zeros((2, 19, 53), np.int32)
    tegula.jit(multiply)[(2,)](fenced(a), fenced(stored), out, 19, 53, 157, *strides)
    np.testing.assert_array_equal(out, a.astype(int) @ b + 5)


@pytest.mark.parametrize(
    ("width", "feature", "register"), [("avx512", "avx512vnni", "zmm"), ("avx2", "avxvnni", "ymm")]
)
def test_the_instruction_is_used(monkeypatch, empty_cache, width, feature, register):
    plain = machine.find_machine(width)
    monkeypatch.setattr(
        cpu, "find_machine", lambda _: dataclasses.replace(plain, features=plain.features | {feature})
    )
    types = {"a": "*i8", "b": "*i8", "out": "*i32"} | dict.fromkeys(["M", "N", "K", "bk", "bn"], "i32")
    listing = tegula.compile(tegula.compiler.ASTSource(tegula.jit(multiply), types), f"cpu:{width}").asm[
        "asm"
    ]
    assert any("vpdpbusd" in line and register in line for line in listing.splitlines())
