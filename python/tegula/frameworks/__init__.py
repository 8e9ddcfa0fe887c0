"""Kernels as operators of other frameworks. Importing one of these packages imports its framework."""
