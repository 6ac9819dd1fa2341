"""Starts, queues, signals and restarts jobs, and carries out the policy's plans."""
