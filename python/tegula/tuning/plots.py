"""Figures, drawn by matplotlib if it is installed."""

from __future__ import annotations

from typing import Any

from tegula.errors import ToolchainError


def new_axes(*, for_screen: bool = False, size: tuple[float, float] | None = None) -> Any:
    """Only a figure `for_screen` touches pyplot, which picks a window system and keeps figures alive."""
    try:
        if for_screen:
            from matplotlib.pyplot import figure as make_figure
        else:
            from matplotlib.figure import Figure as make_figure
    except ImportError:
        raise ToolchainError("plots need matplotlib: pip install 'tegula[plots]'") from None
    return make_figure(figsize=size, layout="constrained").add_subplot()


def literal(text: object) -> str:
    """Keeps matplotlib from reading a label as mathematics."""
    return str(text).replace("$", r"\$")
