"""The client of home files: a child of the keeper that answers the FUSE requests of one pod."""
