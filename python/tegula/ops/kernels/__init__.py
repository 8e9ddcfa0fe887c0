"""One file for each op: its kernels, their tiles on each target, and the code that launches them."""
