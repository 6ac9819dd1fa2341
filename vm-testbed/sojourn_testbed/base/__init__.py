"""What both kinds of testbed host need: paths, system calls, child processes and the installed Sojourn."""
