"""The commands that root runs outside any daemon: `setup`, `doctor`, `init`, `join` and `leave`."""
