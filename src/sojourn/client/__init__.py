"""A command's connection to the migrator on its own host."""
