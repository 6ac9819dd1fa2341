"""A descriptor refers to a symbolic link on a shared folder, and not to where that leads."""

import os

from case import disturbed, expect

os.symlink("program", "link")
fd = os.open("link", os.O_PATH | os.O_NOFOLLOW)

disturbed()

expect(os.readlink("", dir_fd=fd), "program")
