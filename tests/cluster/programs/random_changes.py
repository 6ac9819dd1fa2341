"""random_changes.py SEED STOP|COUNT: makes seeded random changes in the working folder, and prints each one's result.

It goes on until the file STOP exists, or for COUNT steps. Each step depends on the files that it finds, so one change
that is not undone after a crash shows in the output from then on. `random_changes.py describe` prints the tree.
"""

import errno
import mmap
import os
import random
import sys
import time
import zlib
from pathlib import Path

opened, mapped = {}, {}  # by inode number


def describe():
    first_names = {}
    for path in sorted(Path().rglob("*")):
        status = path.lstat()
        if path.is_symlink():
            print(path, os.readlink(path))
        elif path.is_dir():
            print(path, oct(status.st_mode))
        else:
            same_as, content = first_names.setdefault(status.st_ino, path), zlib.crc32(path.read_bytes())
            print(path, oct(status.st_mode), status.st_nlink, same_as, status.st_size, content)


def let_go(*paths):
    """A task that has a file open whose name is gone cannot be checkpointed."""
    for inode in (path.lstat().st_ino for path in paths if os.path.lexists(path)):
        for table in (mapped, opened):
            if inode in table:
                table.pop(inode).close()


def keep_open(dice, path):
    if len(opened) >= 4:
        opened.pop(dice.choice(list(opened))).close()
    let_go(path)
    opened[path.stat().st_ino] = open(path, dice.choice(("r+b", "ab")), buffering=0)  # noqa: SIM115


def map_file(dice, path):
    if len(mapped) >= 2:
        mapped.pop(dice.choice(list(mapped))).close()
    let_go(path)
    with open(path, "r+b") as file:
        mapped[path.stat().st_ino] = mmap.mmap(file.fileno(), 0)


def write(path, mode, data, offset=0):
    let_go(path)
    with open(path, mode) as file:
        file.seek(offset)
        return file.write(data)


def scribble(dice, data):
    mapping = dice.choice(list(mapped.values()))
    at = dice.randrange(len(mapping))
    mapping[at : at + len(data)] = data[: len(mapping) - at]
    if dice.random() < 0.3:
        mapping.flush()


def step(dice):
    paths = sorted(Path().rglob("*"))
    folders = [Path(), *(path for path in paths if path.is_dir() and not path.is_symlink())]
    files = [path for path in paths if path.is_file()] or [Path("missing")]
    new, file = dice.choice([one for one in folders if len(one.parts) < 3]) / dice.choice("abcde"), dice.choice(files)
    any_path, data = dice.choice(paths or files), dice.randbytes(dice.choice((1, 50, 5000, 70_000)))
    offset = dice.randrange(100_000)
    steps = {
        "append": lambda: write(file, "ab", data),
        "create": lambda: write(new, "ab", data),
        "rewrite": lambda: write(new, "wb", data),
        "overwrite": lambda: write(file, "r+b", data, offset),
        "truncate": lambda: let_go(file) or os.truncate(file, offset),
        "chmod": lambda: file.chmod(dice.choice((0o600, 0o644, 0o755))),
        "mkdir": new.mkdir,
        "symlink": lambda: new.is_symlink() or new.with_name("s").symlink_to("/no/where"),
        "link": lambda: os.link(file, new),
        "unlink": lambda: let_go(any_path) or any_path.unlink(),
        "rmdir": any_path.rmdir,
        "rename": lambda: let_go(any_path, new) or os.rename(any_path, new),
        "open": lambda: keep_open(dice, file),
        "write": lambda: dice.choice(list(opened.values())).write(data),
        "map": lambda: map_file(dice, file),
        "scribble": lambda: scribble(dice, data),
        "read": lambda: zlib.crc32(file.read_bytes()),
    }
    name = dice.choice(sorted(steps))
    try:
        return name, len(paths), steps[name]()
    except OSError as error:
        return name, errno.errorcode[error.errno]
    except (IndexError, ValueError):  # Nothing is open, or the file is empty.
        return name, "nothing"


def main(seed, end):
    dice, count = random.Random(seed), 0
    while not (count == int(end) if end.isdigit() else os.path.exists(end)):
        print(count := count + 1, *step(dice), flush=True)
        time.sleep(0 if end.isdigit() else 0.01)


describe() if sys.argv[1] == "describe" else main(*sys.argv[1:])
