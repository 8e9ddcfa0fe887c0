"""Inline PTX for the targets that have no assembler for it.

Assembly that only computes is run while the kernel is traced. Each register holds a tile, with an element for
each thread that would run it, and each instruction emits tile operations. So no back end knows of PTX.
"""
