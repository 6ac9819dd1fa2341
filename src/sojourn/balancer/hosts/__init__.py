"""Handles hosts that join, fall silent or deny access to users, and the network segments on the hosts."""
