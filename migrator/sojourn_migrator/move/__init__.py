"""The two ends of a move, which carry out the instructions of `sojourn.protocol`."""
