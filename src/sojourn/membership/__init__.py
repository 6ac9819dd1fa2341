"""The keys of the cluster's members, the roster of hosts that have joined, and join tokens."""
