"""A full pipe holds find deep in a tree. It compares device numbers on its way back up."""

import os
import select
import subprocess
import tempfile

from case import disturbed, expect

top = tempfile.mkdtemp()
for branch in "abc":
    os.makedirs(folder := os.path.join(top, branch, *"1234567"))
    for number in range(400):
        os.mknod(f"{folder}/{number:0>200}")
finding = subprocess.Popen(["find", top, "-xdev", "-type", "f"], stdout=subprocess.PIPE, cwd=top)
select.select([finding.stdout], [], [])
disturbed()
expect((len(finding.stdout.readlines()), finding.wait()), (1200, 0))
