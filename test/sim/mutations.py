"""Loads seeded mutations of PTX files: `python -m sim.mutations ARCH SEED COUNT FILE...`."""

import random
import re
import sys
from collections import Counter
from pathlib import Path

from cuda.bindings import driver

from sim.device import call, loaded
from sim.snippets import ptx_of
from tegula import sim

AWKWARD = [
    *b'{ } ( ) [ ] ; , | ! @ - + < > : = _ . " /* // \\ \xff 0 -1 0x 0f7F 1e999 4294967296'.split(),
    *b"99999999999999999999 .reg .shared .param .func .entry .v4 .b64 .pred .align call ret".split(),
    b"{" * 5000,
    b"(" * 5000,
]


def mutate(tokens, rng):
    tokens = list(tokens)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(len(tokens))
        span = slice(at, at + rng.choice([1, 1, 1, 2, 20]))
        match rng.randrange(12):
            case 0:
                del tokens[at + 1 :]
            case 1 | 2:
                tokens[span] = [b""]
            case 3:
                tokens[span] *= 2
            case 4 | 5:
                tokens[at] = rng.choice(AWKWARD)
            case 6:
                tokens[at] = tokens[at][: rng.randrange(4)] + bytes([rng.randrange(1, 256)])
            case _:  # A token of the same sort gets past the grammar, to the decoder.
                others = rng.choices(tokens, k=40)
                tokens[at] = next((each for each in others if each[:1] == tokens[at][:1]), others[0])
    return b"".join(tokens)


def tokens_of(text):
    code = re.sub(rb"//.*|\.section[^}]*}", b"", text)
    return re.findall(rb"[.%$]?[\w:$]+\s*|\S\s*", code)


def main(arch, seed, count, *files):
    corpus = [tokens_of(Path(file).read_bytes()) for file in files]
    outcomes = Counter()
    with loaded(ptx_of("", arch), arch):
        for number in range(int(seed), int(seed) + int(count)):
            print(number, file=sys.stderr)  # If this crashes or hangs, the last line is the seed.
            rng = random.Random(number)
            code, module = driver.cuModuleLoadData(mutate(rng.choice(corpus), rng) + b"\0")
            if code == driver.CUresult.CUDA_SUCCESS:
                call(driver.cuModuleUnload, module)
            elif code == driver.CUresult.CUDA_ERROR_INVALID_PTX:
                assert re.match(r"PTX line \d+: \S", sim.last_report()), sim.last_report()
            outcomes[code.name] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
