"""The balancer daemon: keeps the registry of hosts and tasks, runs the policy, and sends the resulting orders."""
