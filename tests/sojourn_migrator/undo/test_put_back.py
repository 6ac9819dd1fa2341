"""Changes that go through the logging server are undone, whoever crashes when, and others' changes are not."""

import errno
import os
import random
import shutil
import time

import pytest

from sojourn.model.undo import ChangedFiles
from sojourn.text import MIB
from sojourn_migrator.home import wire
from sojourn_migrator.undo import put_back
from tests.sojourn_migrator.undo.logged_tree import LoggedTree, snapshot

SEEDS = range(*map(int, os.environ.get("SOJOURN_UNDO_SEEDS", "0:12").split(":")))


@pytest.fixture
def tree(tmp_path):
    umask = os.umask(0o022)
    yield (tree := LoggedTree(tmp_path))
    tree.close()
    os.umask(umask)


def random_step(dice, tree, server):
    paths = sorted(tree.top.rglob("*"))
    folders = [tree.top, *(path for path in paths if path.is_dir() and not path.is_symlink())]
    new, old = dice.choice(folders) / dice.choice("abcdef"), dice.choice(paths or [tree.top / "a"])
    data, offset = dice.randbytes(dice.choice((1, 100, 70_000))), dice.randrange(200_000)
    steps = [
        lambda: server.write(new, data),
        lambda: server.write(old, data),
        lambda: server.write(old, data, offset),
        lambda: server.write(new, data, 0, os.O_TRUNC),
        lambda: server.punch(old, offset, 50_000),
        lambda: server.set(old, size=offset),
        lambda: server.set(old, mode=dice.choice((0o700, 0o755, 0o777))),
        lambda: server.set(old, times=(5, 0, offset, 0)),
        lambda: server.label(old, dice.choice((data[:9], None))),
        lambda: server.mkdir(new),
        lambda: server.mkdir(new),
        lambda: server.symlink(new, b"nowhere"),
        lambda: server.link(old, new),
        lambda: server.remove(old),
        lambda: server.remove(old, is_folder=True),
        lambda: server.rename(old, new),
        lambda: server.rename(dice.choice(folders[1:] or [old]), new),
        lambda: server.rename(old, dice.choice(paths or [new]), dice.choice((0, 2))),
    ]
    dice.choice(steps)()


class PowerCut(BaseException):
    pass


def interrupt_after(monkeypatch, count):
    """Make the undo die just before or just after one of its changes."""
    left = [count]

    def dying(function):
        def call(*arguments, **options):
            for is_after in (False, True):
                left[0] -= 1
                if left[0] < 0:
                    raise PowerCut
                result = result if is_after else function(*arguments, **options)  # noqa: F821
            return result

        return call

    for name in ("rename", "unlink", "link", "mkdir", "rmdir", "pwrite", "ftruncate", "chmod", "fdatasync"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_of_two_tasks_are_undone_to_any_mark_through_crashes_of_the_undo(tree, seed, monkeypatch):
    dice, at_marks = random.Random(seed), {0: {}}
    for _ in range(4):
        servers = [tree.server() for _ in range(dice.choice((1, 2)))]
        for _ in range(3):
            for _ in range(dice.randrange(60)):
                random_step(dice, tree, dice.choice(servers))
            for server in servers:
                server.log.settle()
            tree.marks = max(at_marks) + 1, 0
            at_marks[tree.marks[0]] = snapshot(tree.top)
        for _ in range(dice.randrange(40)):  # The servers then crash, with their windows open.
            random_step(dice, tree, dice.choice(servers))
        mark = dice.choice(sorted(at_marks)[-3:])
        for _ in range(2):
            with monkeypatch.context() as patch:
                interrupt_after(patch, dice.randrange(120))
                try:
                    assert tree.put_back(mark).obstacles == ()
                except PowerCut:
                    continue
        assert tree.put_back(mark).obstacles == ()
        assert snapshot(tree.top) == at_marks[mark]
        tree.marks, at_marks = (mark, 0), {at: files for at, files in at_marks.items() if at <= mark}
    assert (tree.put_back(0).obstacles, snapshot(tree.top), tree.problems) == ((), {}, [])


def test_what_is_taken_away_is_kept_under_its_path(tree):
    (tree.top / "log").write_text("old\n")
    server = tree.server()
    server.write("log", b"new\n"), server.mkdir("out"), server.write("out/result", b"42")
    assert tree.put_back(check_only=True).changed == 3
    assert (tree.top / "log").read_text() == "old\nnew\n"
    (taken,) = tree.put_back().taken_to
    assert os.listdir(tree.top) == ["log"]
    with open(f"{taken}{tree.top}/log") as log, open(f"{taken}{tree.top}/out/result") as result:
        assert (log.read(), result.read()) == ("old\nnew\n", "42")


def test_of_a_large_file_only_the_changed_parts_are_logged_and_kept(tree, monkeypatch):
    monkeypatch.setattr(put_back, "WHOLE_COPY_BYTES", MIB)
    (tree.top / "large").write_bytes(before := os.urandom(8 * MIB))
    tree.server().write("large", b"changed", 5 * MIB)
    (taken,) = tree.put_back().taken_to
    assert (tree.top / "large").read_bytes() == before
    with open(parts := f"{taken}{tree.top}/large.parts", "rb") as file:
        assert (os.pread(file.fileno(), 7, 5 * MIB), os.stat(parts).st_blocks * 512 < MIB) == (b"changed", True)


def append(path, text):
    time.sleep(0.01)
    with open(path, "a") as file:
        file.write(text)


def settle(server):
    server.log.settle()


FOREIGN_CHANGES = {
    "after the job's last": lambda tree, server: (settle(server), append(tree.top / "log", "theirs\n")),
    "between two of the job's": lambda tree, server: (
        append(tree.top / "log", "theirs\n"), server.write("log", b"b\n"),
    ),
    "after the server's crash": lambda tree, server: (time.sleep(1.2), append(tree.top / "log", "theirs\n")),
    "between two intervals": lambda tree, server: (
        settle(server), append(tree.top / "log", "theirs\n"), setattr(tree, "marks", (1, 0)),
        server.write("log", b"b\n"),
    ),
    "while two tasks append": lambda tree, server: (
        (other := tree.server()).write("log", b"b\n"), append(tree.top / "log", "theirs\n"),
        server.write("log", b"c\n"), other.write("log", b"d\n"), settle(server), settle(other),
    ),
}  # fmt: skip


@pytest.mark.parametrize("when", FOREIGN_CHANGES)
@pytest.mark.parametrize("choice", [ChangedFiles.KEEP, ChangedFiles.UNDO])
def test_a_file_that_somebody_else_has_changed_too_is_named_and_the_user_chooses(tree, when, choice):
    (log := tree.top / "log").write_text("old\n")
    (server := tree.server()).write("mine", b"x"), server.write("log", b"a\n")
    FOREIGN_CHANGES[when](tree, server)
    before, (obstacle,) = snapshot(tree.top), tree.put_back().obstacles
    assert (obstacle.code, str(log) in obstacle.message, snapshot(tree.top)) == ("undo-conflict", True, before)
    report = tree.put_back(choice=choice)
    assert (report.obstacles, os.listdir(tree.top)) == ((), ["log"])
    if choice is ChangedFiles.KEEP:
        assert (log.read_bytes(), report.kept) == (before["log"][-1], (str(log),))
    else:
        with open(f"{report.taken_to[0]}{log}") as taken:
            assert (log.read_text(), "theirs" in taken.read()) == ("old\n", True)


def test_others_files_stay_even_in_a_folder_that_the_job_made(tree):
    (server := tree.server()).mkdir("out"), server.write("out/mine", b"x"), settle(server)
    append(tree.top / "beside", "theirs"), append(tree.top / "out/inside", "theirs")
    assert ["out/inside" in reason.message for reason in tree.put_back().obstacles] == [True]
    tree.put_back(choice=ChangedFiles.KEEP)
    assert sorted(snapshot(tree.top)) == ["beside", "out", "out/inside"]


def test_a_renamed_file_or_folder_whose_old_name_is_left_to_others_keeps_its_new_name(tree):
    (tree.top / "data").mkdir()
    for name in ("a", "b", "data/input"):
        (tree.top / name).write_text("old")
    (server := tree.server()).rename("a", "a.bak"), server.write("a", b"new "), server.remove("b")
    server.write("b", b"new "), server.rename("data", "data.old"), server.mkdir("data"), settle(server)
    for name in ("a", "b", "data/extra"):
        append(tree.top / name, "theirs")
    (taken,) = tree.put_back(choice=ChangedFiles.KEEP).taken_to
    assert {str(path.relative_to(tree.top)): path.read_text() for path in tree.top.rglob("*") if path.is_file()} == {
        "a": "new theirs", "a.bak": "old", "b": "new theirs", "data/extra": "theirs", "data.old/input": "old",
    }  # fmt: skip
    with open(f"{taken}{tree.top}/b") as file:
        assert file.read() == "old"


def test_an_error_that_lasts_holds_the_job_and_the_user_can_go_on(tree):
    (tree.top / "state").write_text("old")
    (server := tree.server()).write("state", b"new", 0), settle(server)
    with open(tree.folder.path + b"/taken", "w"):
        (obstacle,) = tree.put_back().obstacles
    assert (obstacle.code, "Not a directory" in obstacle.message) == ("undo-incomplete", True)
    assert (tree.put_back(choice=ChangedFiles.KEEP).obstacles, (tree.top / "state").read_text()) == ((), "new")


def test_a_change_by_others_before_the_jobs_first_is_no_conflict_and_stays(tree):
    (server := tree.server()).write("other", b"x")
    append(tree.top / "log", "theirs\n"), server.write("log", b"mine\n")
    assert (tree.put_back().obstacles, (tree.top / "log").read_text()) == ((), "theirs\n")


def test_a_shared_cache_is_left_as_it_is(tree):
    (server := tree.server()).mkdir("__pycache__"), server.write("__pycache__/a.pyc", b"x"), settle(server)
    append(tree.top / "__pycache__/a.pyc", "y")
    assert (tree.put_back().obstacles, (tree.top / "__pycache__/a.pyc").read_text()) == ((), "xy")


def test_past_its_limit_the_log_is_freed_names_the_file_and_begins_anew_at_the_next_mark(tmp_path):
    tree = LoggedTree(tmp_path, limit_bytes=MIB)
    (tree.top / "large").write_bytes(os.urandom(2 * MIB))
    server = tree.server()
    assert server.write("large", b"new", 0, os.O_TRUNC) == 0
    (obstacle,) = tree.put_back().obstacles
    assert obstacle.code == "undo-incomplete"
    assert f"With {tree.top}/large, it passed jobs.undo_limit, which is 1" in obstacle.message
    tree.marks = 1, 0
    server.write("large", b"er")
    assert (tree.put_back(1).obstacles, (tree.top / "large").read_text()) == ((), "new")
    assert tree.put_back(0, ChangedFiles.UNDO).obstacles != ()
    assert (tree.put_back(0, ChangedFiles.KEEP).obstacles, tree.put_back(0).obstacles) == ((), ())


def test_intervals_before_the_earliest_checkpoint_are_deleted(tree):
    (tree.top / "input").write_bytes(bytes(MIB))
    (server := tree.server()).remove("input")
    for tree.marks in ((1, 0), (2, 0), (3, 1)):
        server.write("log", b"x")
    assert not [path for path in tree.top.parent.rglob("*") if path.is_file() and path.stat().st_size >= MIB]
    assert "reaches back only to the job's earliest checkpoint" in tree.put_back(0).obstacles[0].message
    assert (tree.put_back(1).obstacles, os.listdir(tree.top)) == ((), [])


@pytest.mark.parametrize("suffix", [".log", ".data", None])
def test_a_damaged_or_deleted_log_is_named_and_nothing_is_touched(tree, suffix):
    (tree.top / "state").write_bytes(os.urandom(1000))
    (server := tree.server()).write("state", b"new", 0), settle(server), server.write("more", b"x"), settle(server)
    if suffix:
        with open(next(tree.top.parent.rglob(f"*{suffix}")), "r+b") as file:
            os.pwrite(file.fileno(), b"damage", 40)
    else:
        shutil.rmtree(tree.folder.path)
    before, (obstacle,) = snapshot(tree.top), tree.put_back().obstacles
    assert (obstacle.code, snapshot(tree.top)) == ("undo-incomplete", before)
    assert ("is damaged" if suffix else "has been deleted") in obstacle.message


def test_a_torn_end_of_the_log_is_no_damage(tree):
    tree.server().write("new", b"x")
    with open(next(tree.top.parent.rglob("*.log")), "ab") as file:
        file.write(b"SJU\1" + bytes(100))
    assert (tree.put_back().obstacles, os.listdir(tree.top)) == ((), [])


def test_the_job_sees_neither_the_logs_links_nor_its_folder(tmp_path):
    tree = LoggedTree(tmp_path)
    tree.top = tmp_path
    (tmp_path / "old").write_text("x")
    (server := tree.server()).rename("old", "new")
    assert ((tmp_path / "new").stat().st_nlink, server.ask(wire.StatFile(server.place("new"))).status.links) == (2, 1)
    server.ask(wire.OpenHandle(wire.FilePlace(1 << 30, bytes(tmp_path)), 1, os.O_DIRECTORY))
    assert {entry[0] for entry in server.ask(wire.ReadEntries(1, 0)).entries} == {b".", b"..", b"new", b"work"}
    put_back.tidy(tree.folder, has_checkpoints=False, has_expired=False)
    assert ((tmp_path / "new").stat().st_nlink, sorted(os.listdir(tmp_path))) == (1, ["new", "work"])


def test_a_file_that_cannot_be_linked_is_copied(tree, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "")

    (tree.top / "state").write_text("old")
    monkeypatch.setattr(os, "link", refuse)
    (server := tree.server()).write("state", b"N", 0), server.rename("state", "other"), server.write("other", b"!")
    assert tree.put_back().obstacles == ()
    assert {path.name: path.read_text() for path in tree.top.iterdir()} == {"state": "old"}


def test_a_log_folder_that_others_can_change_is_not_used(tree):
    (squatted := tree.top.parent / f".sojourn-undo-{os.geteuid()}").mkdir()
    squatted.chmod(0o777)
    tree.server().write("new", b"x")
    assert (os.listdir(squatted), tree.put_back().changed) == ([], 1)
    put_back.tidy(tree.folder, has_checkpoints=False, has_expired=True)
