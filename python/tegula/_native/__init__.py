"""Extension modules, built from `lib/`."""
