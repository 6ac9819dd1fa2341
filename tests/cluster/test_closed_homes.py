"""A home on a share that denies root. Each host has the user's own FUSE mount of one folder."""

import subprocess

import pytest

from tests.cluster.lab import PROGRAMS, until

HOME = "/home/user1/share"
HOSTS = ("h1", "h2", "h3")


@pytest.fixture(scope="module")
def home(lab):
    """The folder as its server has it."""
    lab.sh("h1", "mkdir", "-m700", "export", user="user1")
    for host in HOSTS:
        lab.sh(host, "mkdir", HOME, user="user1")
        lab.begin(
            host,
            "bindfs",
            "-f",
            "--no-allow-other",
            "--enable-lock-forwarding",
            "--multithreaded",
            "-osubtype=bindfs",
            "export",
            HOME,
            user="user1",
        )
        until(lambda host=host: HOME in lab.sh(host, "cat", "/proc/mounts").stdout, "the mount")
        assert "Permission denied" in lab.sh(host, "stat", HOME, expect=1).stderr
    return lab.shared / "export"


def at_home(lab, script, **options):
    return lab.sh("h1", "sh", "-ec", f"cd {HOME}; {script}", user="user1", **options).stdout


def test_a_program_with_its_library_and_files_moves(lab, home):
    library, program = (f"{lab.shared}/{name}" for name in ("libstep.so", "homebody"))
    source = PROGRAMS / "homebody.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-DLIBRARY", "-o", library, source], check=True, umask=0o022)
    subprocess.run(
        ["cc", "-o", program, source, f"-L{lab.shared}", "-lstep", "-Wl,-rpath,$ORIGIN"], check=True, umask=0o022
    )
    at_home(lab, f"umask 077; cp {library} {program} .; seq 100000 >input")
    job = at_home(lab, "sojourn run --detach --on h1 -- ./homebody").strip()
    lab.await_output(job, "set")
    lab.move(job, "h2", "h3", "h1", "h2", user="user1")
    (home / "go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "set\nkept\n"
    assert (home / "output").read_text() == "".join(f"{3 * number}\n" for number in range(1, 100001))
    assert (home / "mapped").read_text() == "AB"


def test_a_plain_process_moves_too(lab, home):
    script = (
        "nohup sh -c 'echo set; until [ -e plain.go ]; do sleep 0.05; done; pwd' >plain.out 2>&1 </dev/null & echo $!"
    )
    pid = at_home(lab, script).strip()
    until(lambda: (home / "plain.out").exists() and (home / "plain.out").read_text(), "it to start")
    task = lab.ask("h1", "migrate", pid, "h3", user="user1")["task"]
    (home / "plain.go").touch()
    lab.sh("h1", "sojourn", "wait", task)
    assert (home / "plain.out").read_text() == f"set\n{HOME}\n"


def test_a_file_on_a_mount_that_only_the_home_has_is_served(lab, home):
    lab.sh("h1", "sh", "-c", "cd; mkdir real local; seq 3 >real/input", user="user1")
    lab.begin("h1", "bindfs", "-f", "--no-allow-other", "/home/user1/real", "/home/user1/local", user="user1")
    until(lambda: "user1/local" in lab.sh("h1", "cat", "/proc/mounts").stdout, "the mount")
    job = lab.start(
        "sh",
        "-c",
        "exec <~/local/input; read a; echo set; until [ -e local.go ]; do sleep .05; done; cat",
        user="user1",
    )
    lab.await_output(job, "set")
    lab.move(job, "h2", user="user1")
    (lab.shared / "local.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "set\n2\n3\n"
