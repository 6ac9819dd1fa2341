"""The parts that both backends need: paths, system calls, child processes and the installed Sojourn."""
