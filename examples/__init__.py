"""Example kernels. The wheel carries them as `tegula.examples`, for `tegula demo`."""
