"""The keeper, which is PID 1 of one pod and runs outside both the dumped tree and the migrator's cgroup.

The keeper holds the pod's namespaces, the task's standard streams, its exit status and its cgroup freezer, and CRIU
runs under it. A keeper outlives its migrator, even through an upgrade, so it imports all its code when it starts and
knows as little as possible. A plain process gets a keeper without a pod, which lasts for one move.
"""
