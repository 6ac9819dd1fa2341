"""The monitor: a daemon that samples the load of one host, and needs no privileges."""
