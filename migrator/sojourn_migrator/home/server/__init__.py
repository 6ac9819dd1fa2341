"""The server of home files: a process on the home that carries out one task's file operations as the task's user."""
