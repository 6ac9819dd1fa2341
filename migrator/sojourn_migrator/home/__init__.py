"""Home files: how a task on another host uses the disks of its home host. docs/files.md has the rules.

A *client* in each pod answers the kernel's FUSE requests, and a *server* on the home carries them out as the task's
user. Both outlive the migrators, which only authorise the connection between them.
"""
