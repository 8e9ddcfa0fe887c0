"""Checks the examples on a GPU, and times them beside Triton, cuBLAS and PyTorch."""
