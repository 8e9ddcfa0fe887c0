"""Writes the polynomials of the CPU's math functions: `python tools/fit_polynomials.py`.

Each is near minimax for the error that its function's result sees. Coefficients are rounded one at a
time, lowest first, and the rest fitted again to make up for it.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "python/tegula/backends/cpu/math/coefficients.py"
Curve = Callable[[Any], Any]
mp.mp.dps = 50


def minimax(basis: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, again and again, with more weight where the error was large."""
    weights, scale = np.ones(len(target)), np.abs(basis).max(axis=0)
    for _ in range(40):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / scale * root[:, None], target * root, rcond=1e-15)[0] / scale
        weights = weights * np.abs(basis @ solution - target) + 1e-300
        weights /= weights.sum()
    return solution


def fit(
    name: str, curve: Curve, weight: Curve, low: float, high: float, terms: int, width: int
) -> list[float]:
    points = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / 400) ** 2 for i in range(200)]
    values, weights = [curve(x) for x in points], [weight(x) for x in points]
    basis = np.array([[float(w * x**k) for k in range(terms)] for x, w in zip(points, weights, strict=True)])
    found = [mp.mpf(0)] * terms

    def errors() -> np.ndarray:
        rows = zip(points, values, weights, strict=True)
        return np.array([float(w * (value - mp.polyval(found[::-1], x))) for x, value, w in rows])

    for first in range(terms):
        for _ in range(1 if first else 3):
            for k, change in enumerate(minimax(basis[:, first:], errors()), first):
                found[k] += change
        found[first] = mp.mpf(float(np.dtype(f"f{width // 8}").type(found[first])))
    print(f"{name}, fp{width}, {terms} terms: relative error 2^{np.log2(np.abs(errors()).max()):.1f}")
    return [float(each) for each in found]


def erfcx(x: Any) -> Any:
    return mp.erfc(x) * mp.exp(x * x)


def scaled_erfcx(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return erfcx(x) * (1 + 2 * x)


HALF_LN2, QUARTER_TURN_SQUARED = 0.3468, (1.03 * np.pi / 2) ** 2
# name: (what P is, P, the weight of its error, and for each width: the interval and the number of terms)
FITS: dict[str, tuple[str, Curve, Curve, dict[int, tuple[float, float, int]]]] = {
    "EXP": (
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: abs(r) / mp.exp(r),
        {32: (-HALF_LN2, HALF_LN2, 5), 64: (-HALF_LN2, HALF_LN2, 11)},
    ),
    "EXPM1": (
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        {32: (-HALF_LN2, HALF_LN2, 5), 64: (-HALF_LN2, HALF_LN2, 11)},
    ),
    "LOG": (
        "log1p(f) = f + f^2 P(f)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / abs(mp.log1p(f)),
        {32: (-0.25, 0.5, 8), 64: (-0.25, 0.5, 20)},
    ),
    "LOG2": (
        "log2(1 + f) = f P(f)",
        lambda f: mp.log(1 + f, 2) / f,
        lambda f: f / mp.log(1 + f, 2),
        {32: (-0.25, 0.5, 10), 64: (-0.25, 0.5, 21)},
    ),
    "POWER_LOG": (
        "log2(1 + f) = f P(f), precise enough for an fp32 power",
        lambda f: mp.log(1 + f, 2) / f,
        lambda f: f / mp.log(1 + f, 2),
        {64: (-0.25, 0.5, 13)},
    ),
    "POWER_EXP": (
        "exp2(r) = 1 + r P(r), precise enough for an fp32 power",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        {64: (-0.5, 0.5, 6)},
    ),
    "SIN": (
        "sin(r) = r + r^3 P(r^2)",
        lambda s: (mp.sinc(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.sinc(mp.sqrt(s)),
        {32: (0, QUARTER_TURN_SQUARED, 4), 64: (0, QUARTER_TURN_SQUARED, 8)},
    ),
    "ATAN": (
        "atan(t) = t + t^3 P(t^2)",
        lambda s: (mp.atan(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: s * mp.sqrt(s) / mp.atan(mp.sqrt(s)),
        {32: (0, 1, 8), 64: (0, 1, 20)},
    ),
    "ERF": (
        "erfc(x) = exp(-x - x P(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {32: (0, 4, 8), 64: (0, 6, 24)},
    ),
    "ERFCX": (
        "erfcx(x) (1 + 2 x) = 1 + P((x - 3) / (x + 3))",
        lambda t: scaled_erfcx(t) - 1,
        lambda t: 1 / scaled_erfcx(t),
        {32: (-1, 1, 12), 64: (-1, 1, 25)},
    ),
}
ERF_STEP = 33 / 128


def erf_pieces() -> list[list[float]]:
    first = fit("erf near 0", lambda r: mp.erf(r) / r, lambda r: r / mp.erf(r), 0, ERF_STEP / 2, 5, 32)
    pieces = [[0.0, *first]]
    for centre in (ERF_STEP * index for index in range(1, 16)):
        curve, weight = (lambda r, c=centre: mp.erf(c + r)), (lambda r, c=centre: 1 / mp.erf(c + r))
        pieces.append(fit(f"erf near {centre}", curve, weight, -ERF_STEP / 2, ERF_STEP / 2, 6, 32))
    return [list(column) for column in zip(*pieces, strict=True)]


def spell(numbers: list[float], width: int) -> str:
    words = [str(np.float32(each)) if width == 32 else repr(each) for each in numbers]
    count = 6 if width == 32 else 3
    return (
        "(\n"
        + "".join(f"        {', '.join(words[i : i + count])},\n" for i in range(0, len(words), count))
        + "    )"
    )


def main() -> None:
    text = '"""Polynomials by float width, constant term first. Written by tools/fit_polynomials.py."""\n'
    text += "\n# fmt: off\n"
    for name, (meaning, curve, weight, widths) in FITS.items():
        text += f"\n# {meaning}\n{name} = {{\n"
        for width, extent in widths.items():
            text += f"    {width}: {spell(fit(name, curve, weight, *extent, width), width)},\n"
        text += "}\n"
    text += "\n# For fp32: erf(i * ERF_STEP + r) = the sum of ERF_PIECES[k][i] r^k\n"
    text += f"ERF_STEP = {ERF_STEP}\nERF_PIECES = (\n"
    OUTPUT.write_text(text + "".join(f"    {spell(column, 32)},\n" for column in erf_pieces()) + ")\n")


if __name__ == "__main__":
    main()
