"""Notices when a task changes a system folder. No other host has that change, so the task must then stay.

fanotify reports writes to files for the pod's own mounts. It reports changes to names, modes, times and sizes by path
only for single folders, or for a whole file system and so for every process on the host. A mark on a file system misses
nothing, but each one slows the creation of files there by about a tenth. Where the host's users work, an ordinary
user's task therefore gets marks only on the folders that the user can change, which the migrator searches for.
"""
