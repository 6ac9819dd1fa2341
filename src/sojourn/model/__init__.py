"""The records that all parts share, and pure functions of them. A stored or sent name must never change."""
