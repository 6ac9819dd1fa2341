"""What a task on h2 sees of its home's files a moment after it, or a program on the home, has changed them."""

import ast
import subprocess

import pytest

from tests.cluster.home_folders import USER, ProjectFolder, mount_ext4, refusals
from tests.cluster.lab import until

# It answers within a millisecond, which is well inside the time for which a client trusts a name or a status.
_INTERPRETER = """if True:
    import errno, fcntl, mmap, os, shutil, signal, subprocess, sys, threading, time
    from pathlib import Path
    for line in sys.stdin:
        statements, _, expression = line.rpartition("; ")
        try:
            exec(statements)
            value = eval(expression)
        except OSError as error:
            value = errno.errorcode[error.errno]
        print(repr(value), flush=True)
"""


class Python:
    """Runs lines of Python, and returns the value of a line's last expression or the name of its error."""

    def __init__(self, folder, *launcher):
        command = "sh", "-c", 'cd "$0" && exec "$@"', folder.path, *launcher, "python3", "-c", _INTERPRETER
        self._process = folder.lab.begin("h1", *command, user=USER, stdin=subprocess.PIPE, text=True)
        assert self("os.getcwd()") == folder.path

    def __call__(self, line):
        print(line, file=self._process.stdin, flush=True)
        return ast.literal_eval(self._process.stdout.readline() or self._process.stderr.read())

    def close(self):
        assert self._process.communicate(timeout=60) == ("", "")


@pytest.fixture(scope="module")
def disk(lab):
    return mount_ext4(lab, "/data", mib=32)


@pytest.fixture(scope="module")
def sides(lab, disk):
    folder = ProjectFolder(lab, disk)
    both = Python(folder, "sojourn", "run", "--on", "h2", "--name", "away", "--"), Python(folder)
    yield folder, *both
    for side in both:
        side.close()


@pytest.fixture
def home(sides, request):
    path = f"{sides[0].path}/{request.node.name}"
    assert sides[2](f"os.mkdir({path!r}); os.chdir({path!r})") is None
    return sides[2]


@pytest.fixture
def task(sides, home):
    assert sides[1](f"os.chdir({home('os.getcwd()')!r})") is None
    return sides[1]


def test_a_removed_name_does_not_lead_to_a_new_file_with_its_inode_number(task, home):
    inode = home("Path('old').write_text('old'); os.stat('old').st_ino")
    assert task("os.stat('old').st_ino") == inode
    assert home("os.unlink('old'); Path('new').write_text('new'); os.stat('new').st_ino") == inode
    assert task("os.stat('new'); Path('old').write_text('other')") == 5
    assert home("Path('old').read_text(), Path('new').read_text()") == ("other", "new")


def test_a_link_that_was_made_anew_has_its_new_target(task, home):
    inode = home("os.symlink('one', 'link'); os.lstat('link').st_ino")
    assert task("os.readlink('link')") == "one"
    assert home("os.unlink('link'); os.symlink('second', 'link'); os.lstat('link').st_ino") == inode
    until(lambda: task("os.readlink('link')") == "second", "the new target to show", 10)


def test_a_file_is_found_by_its_first_name_after_its_other_names_have_gone(task, home):
    home("Path('a').write_text('text'); os.link('a', 'b'); os.link('a', 'c')")
    assert task("[os.stat(name).st_nlink for name in 'abc']") == [3, 3, 3]
    home("os.unlink('b'); os.unlink('c')")
    assert task("Path('a').read_text()") == "text"


@pytest.mark.parametrize("removal", ["shutil.rmtree('out')", "os.rename('out', 'older')"], ids=["removed", "renamed"])
def test_a_new_file_is_seen_at_once_in_a_folder_that_was_made_anew(task, home, removal):
    home("os.mkdir('out')")
    assert task("os.stat('out/result')") == "ENOENT"
    home(f"{removal}; os.mkdir('out'); Path('out/result').write_text('new')")
    assert task("Path('out/result').read_text()") == "new"


def test_a_file_that_is_replaced_all_the_time_can_always_be_opened(task, home):
    home("Path('state').write_text('whole')")
    replace = "import os\\nwhile True: open('next', 'w').write('whole'); os.rename('next', 'state')"
    inode = home(
        f"""first = os.stat('state'); writer = subprocess.Popen(["python3", "-c", "{replace}"]); first.st_ino"""
    )
    try:
        until(lambda: home("os.stat('state').st_ino") != inode, "the writer to begin")
        assert task("{Path('state').read_text() for _ in range(500)}") == {"whole"}
    finally:
        home("writer.kill(); writer.wait()")


def test_an_open_shows_the_size_even_if_the_client_had_heard_of_it_before(task, home):
    home("Path('log').write_text('1')")
    assert task("file = open('log'); fcntl.flock(file, fcntl.LOCK_SH); os.stat('log').st_size") == 1
    home("Path('log').write_text('123')")
    assert task("fcntl.flock(file, fcntl.LOCK_UN); Path('log').read_text()") == "123"


def test_a_status_that_was_fetched_in_advance_does_not_undo_what_an_open_has_shown(task, home):
    home("[Path(name).write_text('1') for name in 'abcdef']; os.link('a', 'link')")
    assert task("[os.stat(name).st_size for name in 'abcdef']") == [1] * 6
    home("Path('a').write_text('123')")
    assert task("file = open('a'); os.stat('link'); file.read()") == "123"


def test_data_in_a_mapping_is_not_taken_for_a_hole(task):
    task("fd = os.open('sparse', os.O_RDWR | os.O_CREAT); os.truncate(fd, 1 << 20)")
    assert task("pages = mmap.mmap(fd, 0); pages[8192] = 1; 0 <= os.lseek(fd, 0, os.SEEK_DATA) <= 8192") is True
    task("pages.close(); os.close(fd)")


def test_a_mapping_shows_what_the_task_has_appended(task):
    task("Path('log').write_text('1'); file = open('log'); 0")
    task("import ctypes; libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p; 0")
    assert task("page = libc.mmap(None, 4096, 1, 1, file.fileno(), None); ctypes.string_at(page, 2)") == b"1\0"
    assert task("os.write(fd := os.open('log', os.O_WRONLY | os.O_APPEND), b'2'); ctypes.string_at(page, 2)") == b"12"
    task("libc.munmap(ctypes.c_void_p(page), 4096); os.close(fd)")


def test_an_open_waits_for_a_program_on_the_home_to_give_up_its_lease(task, home):
    home("Path('leased').write_text('text'); fd = os.open('leased', os.O_RDONLY); 0")
    home("signal.signal(signal.SIGIO, lambda *_: os.close(fd)); fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)")
    assert task("Path('leased').write_text('new')") == 3


def test_neither_a_move_nor_a_later_write_hides_that_a_write_has_failed(lab, task, home):
    task("fd = os.open('large', os.O_WRONLY | os.O_CREAT); os.write(fd, bytes(2 << 20)); os.fsync(fd)")
    assert home("Path('filler').write_bytes(bytes(64 << 20))") == "ENOSPC"
    try:
        # A task that streams is not kept waiting for the outcome of each write.
        assert task("pages = mmap.mmap(-1, 1 << 19); os.write(fd, pages)") == 1 << 19
        for _ in range(2):
            assert "No space left on device" in refusals(lab, "away", "h3")["file-closed"]
    finally:
        home("os.unlink('filler')")
    assert [task("os.write(fd, b'more')"), task("os.write(fd, b'more')"), task("os.close(fd)")] == ["ENOSPC"] * 3


def test_files_on_two_of_the_homes_disks_are_never_taken_for_one(lab, task, home):
    here = home("os.mkdir('one'); os.mkdir('two'); os.getcwd()")
    lab.sh(
        "h1", "sh", "-ec", f"cd {here}; for name in one two; do mount -t tmpfs none $name; echo $name >$name/f; done"
    )
    assert home("os.stat('one/f').st_ino") == home("os.stat('two/f').st_ino")
    assert task("subprocess.run(['diff', 'one/f', 'two/f'], capture_output=True).returncode") == 1


def test_a_file_that_was_read_only_from_the_start_stays_open_for_writing_and_closed_to_a_new_open(lab, task, home):
    assert task("fd = os.open('pack', os.O_WRONLY | os.O_CREAT, 0o444); os.write(fd, b'h2 ')") == 3
    for host in ("h3", "h1", "h2"):
        assert refusals(lab, "away", host) == {}
        assert task(f"os.write(fd, b'{host} '); os.open('pack', os.O_WRONLY)") == "EACCES"
    assert task("os.close(fd)") is None
    assert home("Path('pack').read_text(), os.stat('pack').st_mode & 0o777") == ("h2 h3 h1 h2 ", 0o444)


def test_a_file_that_grows_all_the_time_is_followed_through_moves(lab, task, home):
    home("Path('log').touch(); writer = subprocess.Popen(['sh', '-c', 'while echo >>log; do sleep 0.01; done']); 0")
    try:
        task("log = open('log', 'rb', 0); 0")
        for host in ("h1", "h3", "h2"):
            assert refusals(lab, "away", host) == {}
            size = home("os.stat('log').st_size")
            until(lambda size=size: task("log.read(); log.tell()") > size, "the task to read further")
    finally:
        home("writer.kill(); writer.wait()")


def test_a_program_that_a_task_has_just_written_can_be_run_at_home(lab):
    script = "for n in 1 2 3 4 5; do sojourn run --on h2 -- cp /bin/echo echo$n; ./echo$n $n; done"
    assert ProjectFolder(lab).sh(script).split() == list("12345")
