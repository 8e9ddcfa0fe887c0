"""Runs code that was written for Triton."""
