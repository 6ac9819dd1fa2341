"""Real programs in a home that only h1 has: how to start them, move them, and compare what they wrote."""

import json
import os
import secrets
import shlex
import subprocess

from tests.cluster.homes import HomeFolder
from tests.cluster.lab import until

USER, HOME = "user1", "/home/user1"
# It prints what is compared of each entry of a tree. The times are left out, since no two runs have the same.
_DESCRIBE = """if True:
    import hashlib, os, stat, sys
    first_names = {}
    os.chdir(sys.argv[1])
    for path in sorted(os.path.join(top, name) for top, folders, files in os.walk(".") for name in folders + files):
        status, content = os.lstat(path), None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            attributes = sorted((name, os.getxattr(path, name)) for name in os.listxattr(path))
            content = status.st_size, hashlib.sha256(open(path, "rb").read()).hexdigest(), attributes
        first = first_names.setdefault((status.st_dev, status.st_ino), path)
        print(ascii((path, oct(status.st_mode), status.st_uid, status.st_nlink, first, content)))
"""


class ProjectFolder(HomeFolder):
    """A folder in the home from which real programs are run."""

    def __init__(self, lab, parent=HOME):
        super().__init__(lab, parent)
        self.control = lab.shared / os.path.basename(self.path)  # Gates are on the share, and so need no home.

    def call(self, *command, **options):
        """Run a command in the folder on h1, outside Sojourn, and return its output."""
        return self.sh(shlex.join(map(str, command)), **options)

    def run(self, *command, on="h1", options=()):
        where = ("--on", on) if on else ()
        return self.call("sojourn", "run", "--detach", *where, *options, "--", *command).strip()

    def move(self, task, host, passing, *options):
        """Move a task. If an obstacle with a code in `passing` is in the way, ask the task to let go of it.

        The request is the file CONTROL.yield. No other refusal may occur.
        """
        request = self.control.with_suffix(".yield")

        def has_moved():
            if refused := refusals(self.lab, task, host, *options):
                assert refused.keys() <= set(passing), refused
                request.touch()
            return not refused

        until(has_moved, f"{task} to move to {host}", 120)
        request.unlink(missing_ok=True)

    def finish(self, job):
        """Wait for a job to succeed, and return its output."""
        status = self.lab.sh("h1", "sojourn", "wait", job, expect=None).returncode
        logs = self.lab.sh("h1", "sojourn", "logs", job)
        assert (status, logs.stderr) == (0, ""), f"{job} exited {status}: {logs.stdout[-2000:]}{logs.stderr}"
        return logs.stdout

    def tree(self, below="."):
        return self.call("python3", "-c", _DESCRIBE, below).splitlines()


def mount_ext4(lab, path, mib=256):
    """Give h1 a disk. Unlike a host's root, ext4 reuses inode numbers at once, and lists names by their hashes."""
    image = lab.shared / f"{secrets.token_hex(4)}.ext4"
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", "-N20000", image, f"{mib}M"], check=True, capture_output=True)
    mount_image(lab, "h1", image, path)
    lab.sh("h1", "chown", USER, path)
    return path


def mount_image(lab, host, image, path, options="rw"):
    attach = "losetup", "--find", "--show", image
    loop = subprocess.run(attach, check=True, capture_output=True, text=True).stdout.strip()
    try:
        node, number = f"/dev/{image.name}", os.minor(os.stat(loop).st_rdev)
        lab.sh(host, "sh", "-ec", f"mknod {node} b 7 {number}; mkdir -p {path}; mount -o {options} {node} {path}")
    finally:  # The kernel puts this off until the host has ended.
        subprocess.run(["losetup", "--detach", loop], check=True)


def refusals(lab, task, host, *options):
    """Try a move, and return the messages of its refusal by their codes. There are none if the task has moved."""
    done = lab.sh("h1", "migrate", task, host, *options, "--json", user=USER, expect=None)
    move = json.loads(done.stdout)
    assert move.get("outcome") in ("moved", "refused"), done.stdout + done.stderr
    return {reason["code"]: reason["message"] for reason in move["reasons"] if move["outcome"] == "refused"}
