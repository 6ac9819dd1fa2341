"""This host's availability, its policy towards its owner, and which users may use it."""
