"""This host's dealings with the rest of the cluster: the heartbeat, and finding tasks on other hosts."""
