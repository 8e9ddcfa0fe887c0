"""The GPU's clock and sizes, for kernels that look for them here."""

from tegula.language.extra.cuda import globaltimer, num_threads, num_warps, smid

__all__ = ["globaltimer", "num_threads", "num_warps", "smid"]
