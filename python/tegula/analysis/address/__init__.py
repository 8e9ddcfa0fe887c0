"""What the compiler can tell about addresses."""
