"""The addresses on the private link between this machine and a QEMU guest's agent."""

# A second cable, from the guest to QEMU's own network namespace and no further. Cuts and throttles leave it alone.
OUTER_ADDRESS, INNER_ADDRESS, PORT = "10.78.0.1", "10.78.0.2", 7400
