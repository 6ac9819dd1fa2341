"""This host's dealings with the rest of the cluster: what its heartbeat must report, and finding other hosts' tasks."""
