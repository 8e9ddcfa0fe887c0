"""Triton and PyTorch, on the same source and the same memory."""

import importlib.util
import sys
from pathlib import Path

from .cases import Calling


def why_missing():
    """Why the peers cannot run here, or None."""
    try:
        import torch
        import triton  # noqa: F401
    except ImportError as error:
        return str(error)
    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} finds no GPU"


class Peers:
    def __init__(self, folder, device="cuda"):
        import torch
        import triton

        self._torch, self._folder = torch, Path(folder)
        self.versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
        triton.set_allocator(
            lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device)
        )

    def _in_triton(self, module):
        """The example's file with its two imports changed. Triton reads kernels from files."""
        source = Path(module.__file__).read_text()
        source = source.replace("import tegula\n", "import triton as tegula\n")
        source = source.replace("import tegula.language as tl\n", "import triton.language as tl\n")
        path = self._folder / f"in_triton_{Path(module.__file__).name}"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        translated = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(translated)
        return translated

    def triton(self, case, arrays):
        """A function of a config, which writes the last of `arrays`."""
        module = self._in_triton(case.module)
        kernel = getattr(module, case.kernel_name)
        tensors = {id(array): self._torch.from_dlpack(array) for array in arrays}

        def launch(grid, *args, **kwargs):
            return kernel[grid](*(tensors.get(id(each), each) for each in args), **kwargs)

        return lambda config: case.call(Calling(launch), arrays, config, module)

    def library(self, case, arrays):
        """A function that returns the result as a new tensor."""
        tensors = [self._torch.from_dlpack(array) for array in arrays[:-1]]
        return lambda: case.library[1](self._torch, *tensors)
