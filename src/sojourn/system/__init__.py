"""Access to the operating system that several packages need: libc, cgroups and files."""
