"""How far a digit of an address goes, in the elements that a mask leaves on.

    512 trip + arange(0, 512)   under the mask   512 trip + arange(0, 512) < n   lies in   [0, n - 1]

That holds if the mask's own arithmetic does not wrap, which becomes one of the range's needs.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tegula import ir
from tegula.analysis.collisions.footprints import Pattern
from tegula.analysis.collisions.polynomials import (
    Monomial,
    Polynomial,
    Symbol,
    compact,
    highest,
    lowest,
    number,
    slope_of,
)
from tegula.analysis.collisions.symbolic import Comparison
from tegula.analysis.formulas import Formula
from tegula.analysis.ranges import Range, RangeAnalysis

_STEEPEST = 1 << 16


class Extent(NamedTuple):
    range: Range
    is_tight: bool
    """Whether the mask is understood. If not, the range may take in columns that the array does not have."""


class Extents:
    def __init__(self, ranges: RangeAnalysis) -> None:
        self.ranges = ranges
        self._of_symbol = functools.cache(self._derive)

    def _derive(self, symbol: Symbol) -> Range | None:
        if isinstance(source := symbol.source, ir.Loop):
            return self.ranges.trips(source) if isinstance(source, ir.ForOp) else None
        if (
            symbol.is_tile
            or ir.is_pointer(ir.element_of(source))
            or not (found := self.ranges[source]).is_finite
        ):
            return None
        # Intervals overstate anything else, and a launch could then fail their needs for no reason.
        is_exact = found.is_point or isinstance(ir.producer_of(source), (ir.GridQuery, ir.BlockIdOp))
        return found if is_exact or not self.ranges.at_launch else None

    def is_fixed(self, symbol: Symbol) -> bool:
        """Whether it has one value for a whole launch, which the host can compute."""
        found = self._of_symbol(symbol)
        return found is not None and found.is_point and isinstance(found.low, Formula) and not symbol.is_trip

    def of_term(self, factor: Range, monomial: Monomial) -> Range | None:
        for found in map(self._of_symbol, monomial):
            if found is None or (product := self.ranges.product(factor, found)) is None:
                return None
            factor = product
        return factor

    def of(self, known: Polynomial) -> Range | None:
        total = Range(0, 0)
        for monomial, table in known.terms.items():
            if (term := self.of_term(Range(lowest(table), highest(table)), monomial)) is None:
                return None
            total = self.ranges.sum(total, term)
        return total

    def masked(self, digit: Polynomial, pattern: Pattern, elsewhere: set[Symbol]) -> Extent | None:
        """`elsewhere` are the symbols in the address's other digits."""
        if (found := self.of(digit)) is None:
            return None
        is_masked, is_understood = bool(digit.axes & pattern.obscured_axes), False
        for comparison in pattern.comparisons:
            excess = comparison.lesser - comparison.greater + number(comparison.gap)
            if not excess.axes & digit.axes:
                continue
            is_masked = True
            if (limit := self._limit(digit, excess, comparison)) is not None:
                high = self.ranges.combine("min", found.high, limit.high)
                found = Range(found.low, high, found.needs | limit.needs)
                is_understood |= excess.symbols.isdisjoint(elsewhere)
        return Extent(found, is_understood or not is_masked)

    def _limit(self, digit: Polynomial, excess: Polynomial, comparison: Comparison) -> Range | None:
        """Its high end bounds the digit: `excess` is not positive, so taking it away makes nothing lower."""
        axis = min(excess.axes & digit.axes)
        rise = slope_of(excess.constant, axis)
        if not rise or not 0 < (times := slope_of(digit.constant, axis) // rise) < _STEEPEST:
            return None
        rest = (digit - excess * number(times)).map(compact)
        if rest.axes or (found := self.of(rest)) is None:
            return None
        for side in (comparison.lesser, comparison.greater):
            most = (1 << side.bits - 1) - 1
            if (whole := self.of(side)) is None or (exact := whole.within(-most - 1, most)) is None:
                return None
            found = found._replace(needs=found.needs | exact.needs)
        return found
