"""Recognises the descriptor of a POSIX message queue."""

from sojourn_migrator.linux import syscalls

MQUEUE_MAGIC = 0x19800202


def is_queue(link: str, target: bytes) -> bool:
    """Return whether a descriptor is a POSIX message queue, given its link in /proc and that link's text.

    The text for a queue looks like the path of a file in the root folder.
    """
    return target.rfind(b"/") == 0 and target != b"/" and syscalls.file_system(link) == MQUEUE_MAGIC
