"""Functions beyond the core language."""

from tegula.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
