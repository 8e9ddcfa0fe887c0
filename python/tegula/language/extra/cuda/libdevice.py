"""The same functions as `tl.extra.libdevice`, for kernels that look for them here."""

from tegula.language.extra.libdevice import *  # noqa: F403
