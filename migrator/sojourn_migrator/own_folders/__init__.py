"""A task's own folders, which are on an ext4 image that travels with the task, so that each file keeps its identity.

`image` makes the image, `pod_mount` mounts it in the keeper, `quota` keeps it within its limit and its host's disk,
`sender` sends it in a move or a checkpoint, and `reader` serves `sojourn cp`. A task that version 0.1.0 started has
no image: its folders are areas of the pod's folder, which the page stream carries file by file.
"""
