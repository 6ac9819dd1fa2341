"""What the balancer knows of hosts and tasks. This code is pure: it has no clock, socket or file."""
