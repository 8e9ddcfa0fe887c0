"""Reverse mode, as a pass from the tile dialect to the tile dialect. This loads MLIR.

    x = load(x_ptr)                     x = load(x_ptr); y = exp(x)
    store(out_ptr, exp(x))      ->      g = load(dout_ptr)
                                        atomic_add(dx_ptr, where(g == 0, 0, g * y))

`kernels` runs the steps. `sweep` copies each block and then walks it backwards, by the `rules`. `pruning`
drops whatever of the copy and of the tapes no gradient needs.
"""
