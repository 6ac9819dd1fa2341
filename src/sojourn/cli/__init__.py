"""The `sojourn`, `migrate` and `sojourn-rsh` commands. `main` lists the module of each subcommand."""
