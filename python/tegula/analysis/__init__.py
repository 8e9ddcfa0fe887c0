"""Facts about tile IR that hold on every target."""
