"""Changes files in its own folders at random until `NAME.stop` exists, and checks them against what it remembers."""

import mmap
import os
import random
import sys
import time

FILES, MAX_BYTES = 24, 2 << 20
dice, contents = random.Random(sys.argv[1]), {}


def change(path):
    content = contents.setdefault(path, bytearray())
    with open(path, "r+b" if content else "w+b", buffering=0) as file:
        if file.read() != content:
            sys.exit(f"{path} is not as it was written")
        start, data, kind = dice.randrange(MAX_BYTES), dice.randbytes(dice.randrange(1, 1 << 17)), dice.random()
        if kind < 0.05:
            os.unlink(path)
            del contents[path]
        elif kind < 0.1:
            del content[start:]
            file.truncate(len(content))
        elif kind < 0.4 and start + len(data) <= len(content):
            with mmap.mmap(file.fileno(), 0) as mapping:
                mapping[start : start + len(data)] = content[start : start + len(data)] = data
        else:
            content.extend(bytes(max(0, start - len(content))))
            content[start : start + len(data)] = data
            os.pwrite(file.fileno(), data, start)
        if dice.random() < 0.1:
            os.fsync(file.fileno())


paths = [f"{folder}/{number}" for folder in ("/tmp", "/dev/shm") for number in range(FILES // 2)]
for name in paths * 10:
    change(name)
print("ready", flush=True)
while not os.path.exists(f"{sys.argv[1]}.stop"):
    change(dice.choice(paths))
    time.sleep(0.002)
for name in paths:
    change(name)
print("intact")
