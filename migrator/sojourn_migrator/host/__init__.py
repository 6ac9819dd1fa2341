"""What concerns this host as a whole: its availability, its owner, which users it admits, and its network's health."""
