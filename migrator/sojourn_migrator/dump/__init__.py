"""Pre-copy, the dump, and the patches to CRIU's images. Moves and checkpoints both use them."""
