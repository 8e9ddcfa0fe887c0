"""Benchmarks. Each times Tegula beside a peer in one run; `python -m bench` runs the CPU ones."""
