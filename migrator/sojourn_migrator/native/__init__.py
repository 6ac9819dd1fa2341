"""The parts of Sojourn that are written in C, and the code that runs them."""
