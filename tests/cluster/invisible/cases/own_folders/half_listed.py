"""A listing that is half read goes on where it was, in a folder from which files have been removed."""

import itertools
import os
import tempfile

from case import disturbed, expect

folder, names = tempfile.mkdtemp(), [f"name-{number}" for number in range(4000)]
for name in names:
    os.mknod(f"{folder}/{name}")
for name in names[::4]:
    os.unlink(f"{folder}/{name}")
whole, listing = os.listdir(folder), os.scandir(folder)
first_half = [entry.name for entry in itertools.islice(listing, 1500)]
disturbed()
expect(first_half + [entry.name for entry in listing], whole)
