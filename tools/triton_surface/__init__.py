"""Lists what the alias lacks of the installed Triton, or types differently. See docs/triton.md."""
