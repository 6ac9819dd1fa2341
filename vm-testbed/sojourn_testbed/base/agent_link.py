"""The addresses on the private link between this machine and a QEMU guest's agent."""

# This second link leads from the guest only to QEMU's own network namespace. `cut` and `throttle` do not affect it.
OUTER_ADDRESS, INNER_ADDRESS, PORT = "10.78.0.1", "10.78.0.2", 7400
