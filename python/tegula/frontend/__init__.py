"""Python source to the tile dialect. `signature` and `dependencies` work without MLIR."""
