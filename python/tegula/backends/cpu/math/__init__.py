"""The bodies of elementwise functions, as straight-line vector code. docs/math.md gives their errors."""
