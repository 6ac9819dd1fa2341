"""grower.py NAME MIB [SCORE]: takes that much memory, goes on changing it, and checks it once NAME.stop exists."""

import os
import random
import sys
import time
from pathlib import Path

name, wanted, *score = sys.argv[1:]
if score:
    Path("/proc/self/oom_score_adj").write_text(score[0])
noise = os.urandom(1 << 20)
blocks, versions = [], list(range(int(wanted)))
for version in versions:
    blocks.append(bytearray(b"%8d" % version + noise))
    time.sleep(0.015)
print("grown", flush=True)
while not os.path.exists(f"{name}.stop"):
    number = random.randrange(len(blocks))
    versions[number] += 1
    blocks[number][:8] = b"%8d" % versions[number]
    time.sleep(0.1)
is_intact = all(block == b"%8d" % version + noise for version, block in zip(versions, blocks, strict=True))
print("intact" if is_intact else "damaged")
