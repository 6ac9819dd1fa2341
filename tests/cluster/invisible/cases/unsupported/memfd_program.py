"""A process runs a program that exists only in a memfd."""

import os
import subprocess
from pathlib import Path

from case import disturbed, expect

program = os.memfd_create("cat")
os.write(program, Path("/bin/cat").read_bytes())
pipe = subprocess.PIPE
cat = subprocess.Popen(["cat"], executable=f"/proc/self/fd/{program}", pass_fds=[program], stdin=pipe, stdout=pipe)

disturbed()

expect(cat.communicate(b"words")[0], b"words")
