"""Where Sojourn keeps its files on a host."""

from pathlib import Path

CONFIG_FILE = Path("/etc/sojourn/sojourn.toml")
MEMBERS_FILE = Path("/etc/sojourn/members.toml")
STATE_FOLDER = Path("/var/lib/sojourn")
ROSTER_FILE = STATE_FOLDER / "roster.json"  # The migrator writes this file, and the monitor reads it.
PODS_FOLDER = STATE_FOLDER / "migrator" / "pods"
CRIU_FOLDER = STATE_FOLDER / "criu"
# `sojourn setup` writes this file, and the balancer sends it to hosts that join.
BUNDLE_FILE = CRIU_FOLDER / "bundle.zip"
