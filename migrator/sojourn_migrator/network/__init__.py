"""The pods' network: segments on a VXLAN overlay, their firewall rules, and the tasks' host names."""
