"""Single fp32 math functions on one core and in its cache, beside PyTorch: python -m bench.math_speed"""

import functools
import sys

import torch

import tegula
import tegula.language as tl
from bench.harness import compare, give_peers_their_best, print_machine

NAMES = ("exp", "exp2", "log", "tanh", "erf", "sin", "log1p", "expm1", "pow")
COUNT, BLOCK = 1 << 16, 4096


@tegula.jit
def apply(x_ptr, out_ptr, NAME: tl.constexpr, OPERANDS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, getattr(tl.extra.libdevice, NAME)(*(tl.load(x_ptr + i),) * OPERANDS))


def main():
    give_peers_their_best()
    torch.set_num_threads(1)
    tegula.settings.num_threads = 1
    print_machine()
    x, ours, theirs = torch.rand(COUNT) * 4, torch.empty(COUNT), torch.empty(COUNT)
    for name in sys.argv[1:] or NAMES:
        operands = 2 if name == "pow" else 1
        launch = functools.partial(apply[(COUNT // BLOCK,)], x, ours, name, operands, BLOCK)
        peer = functools.partial(getattr(torch, name), *[x] * operands, out=theirs)
        launch()
        torch.testing.assert_close(ours, peer())
        compare(name, launch, {"PyTorch": peer}, rounds=3)


if __name__ == "__main__":
    main()
