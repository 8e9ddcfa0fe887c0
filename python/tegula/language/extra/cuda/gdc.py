"""Grid dependency control, for kernels that look for it here."""

from tegula.language.extra.cuda import gdc_launch_dependents, gdc_wait

__all__ = ["gdc_launch_dependents", "gdc_wait"]
