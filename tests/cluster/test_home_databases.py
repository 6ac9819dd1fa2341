"""An SQLite database in WAL mode is never used through two hosts' memory at once, which would corrupt it."""

import shlex

import pytest

from tests.cluster.homes import HomeFolder, held_at, refusal
from tests.cluster.lab import until

OPEN = "import sqlite3; db = sqlite3.connect('db', isolation_level=None); db.execute('pragma journal_mode = wal'); "
ADD = "db.execute('create table if not exists t (x)'); db.execute('insert into t values (randomblob(3000))'); "
COUNT = "print(*db.execute('select count(*) from t').fetchone(), *db.execute('pragma integrity_check').fetchone()); "


@pytest.fixture
def home(lab):
    return HomeFolder(lab)


def plain(lab, home, program):
    script = f"cd {home.path}; exec python3 -uc {shlex.quote(program)}"
    return lab.begin("h1", "sh", "-c", script, stdin=-1, user="user1")


def test_while_a_task_has_a_database_away_from_home_nobody_else_gets_into_it(lab, home):
    job = home.start(f"{OPEN}{ADD}pause('set'); {ADD}{COUNT}", "h1").reach("set")
    lab.move(job.id, "h2", "h3", user="user1")
    at_home, elsewhere = plain(lab, home, OPEN + ADD), home.start(OPEN + ADD, "h2")
    assert b"locking protocol" in at_home.communicate()[1]
    assert "locking protocol" in lab.sh("h1", "sojourn", "logs", "--follow", elsewhere.id, expect=None).stderr
    lab.move(job.id, "h1", user="user1")
    assert plain(lab, home, OPEN + ADD + COUNT).communicate()[0] == b"2 ok\n"
    lab.move(job.id, "h2", user="user1")
    assert job.finish("set") == ["set", "3", "ok"]
    assert home.sh("ls") == "db\n"


def test_a_task_that_shares_a_database_on_its_home_stays_there(lab, home):
    job = home.start(f"{OPEN}{ADD}pause('set'); {ADD}{COUNT}", "h1").reach("set")
    other = plain(lab, home, f"{OPEN}{ADD}print(); input()")
    other.stdout.readline()
    assert f"SQLite database {home.path}/db with another" in refusal(lab, job.id, "h2", "--move-locks")["shared-lock"]
    other.communicate(b"\n")
    lab.move(job.id, "h2", user="user1")
    assert job.finish("set") == ["set", "3", "ok"]


def test_a_task_that_comes_second_gets_the_database_as_the_first_has_left_it(lab, home):
    other = plain(lab, home, f"{OPEN}{ADD}print(); input(); {ADD * 20}db.execute('pragma wal_checkpoint')")
    other.stdout.readline()
    job = home.start(f"{OPEN}{ADD}{COUNT}", "h2")
    until(lambda: lab.sh("h1", "cat", "/proc/locks").stdout.count(" 128 128") > 1, "the task to open the database")
    assert other.communicate(b"\n") == (b"", b"")
    assert job.finish() == ["22", "ok"]


def test_a_task_that_was_locked_out_and_closes_last_keeps_what_others_have_committed(lab, home):
    home.sh(f"python3 -c {shlex.quote(OPEN + ADD)}")
    other = plain(lab, home, f"{OPEN}{COUNT}input(); {ADD * 5}")
    other.stdout.readline()
    program = """
        import sqlite3
        try: (db := sqlite3.connect("db")).execute("select * from t")
        except sqlite3.OperationalError: pause("locked-out")
        db.close()
    """
    job = home.start(program, "h2").reach("locked-out")
    assert other.communicate(b"\n") == (b"", b"")
    job.finish("locked-out")
    assert plain(lab, home, OPEN + COUNT).communicate()[0] == b"6 ok\n"


def test_a_task_has_its_database_to_itself_again_after_a_move_home_has_failed(lab, home):
    job = home.start(f"{OPEN}{ADD}pause('set'); {ADD}{COUNT}", "h2").reach("set")
    with held_at(lab, "h2", "ready", "migrate", job.id, "h1", expect=1):
        assert "WRITE" not in lab.sh("h1", "grep", " 128 128", "/proc/locks").stdout
        lab.sh("h1", "migrate", "--abort", job.id)
    until(lambda: "WRITE" in lab.sh("h1", "grep", " 128 128", "/proc/locks").stdout, "the guard to be exclusive")
    assert job.finish("set") == ["set", "2", "ok"]


def test_the_processes_of_one_task_share_a_database_away_from_home(lab, home):
    worker = f"{OPEN}db.execute('pragma busy_timeout = 60000'); {ADD * 25}"
    program = f"""
        import subprocess
        {OPEN}{ADD}
        workers = [subprocess.Popen([sys.executable, "-c", {worker!r}]) for _ in range(4)]
        assert not any([worker.wait() for worker in workers])
        {COUNT}
    """
    assert home.start(program, "h2").finish() == ["101", "ok"]


def test_a_task_does_not_leave_its_home_in_the_middle_of_reading_a_database(lab, home):
    job = home.start(f"{OPEN}{ADD}db.execute('begin'); {COUNT}pause('set'); {COUNT}", "h1").reach("set")
    assert "db-shm" in refusal(lab, job.id, "h2")["shared-lock"]
    lab.sh("h1", "migrate", job.id, "h2", "--move-locks")
    lab.move(job.id, "h3", "h1", user="user1")
    assert job.finish("set") == ["1", "ok", "set", "1", "ok"]
