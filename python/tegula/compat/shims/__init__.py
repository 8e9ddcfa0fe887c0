"""What exists only because Triton has it. `tegula.compat.modules` gives each name its module path."""
