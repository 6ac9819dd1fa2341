"""The batch queue on real hosts, judged by what the jobs themselves wrote."""

import secrets
from itertools import accumulate

import pytest

from tests.cluster.lab import until


class Record:
    """A file on the share to which jobs append lines."""

    def __init__(self, lab):
        self._lab, self.name = lab, f"record-{secrets.token_hex(4)}"
        (lab.shared / self.name).touch()
        (lab.shared / self.name).chmod(0o666)

    def lines(self):
        return (self._lab.shared / self.name).read_text().splitlines()

    def note(self, text):
        return f"echo {text} >>{self.name}"

    @property
    def gate(self):
        return f"until [ -e {self.name}.go ]; do sleep 0.1; done"

    def open_gate(self):
        (self._lab.shared / f"{self.name}.go").touch()


def sojourn(lab, *words, user="user1", host="h2", **options):
    return lab.sh(host, "sojourn", *words, user=user, **options)


def submit(lab, script, *options, user="user1"):
    return sojourn(lab, "submit", *options, "--", "sh", "-c", script, user=user).stdout.strip()


@pytest.fixture(scope="module")
def pool(lab):
    """The hosts' load is the machine's, so the jobs ask for little, and other tests cannot keep them waiting."""
    return lab


def test_an_array_runs_each_element_once_within_its_cap_and_then_its_dependants(pool):
    record = Record(pool)
    script = f"{record.note('+$SOJOURN_ARRAY_INDEX')}; echo $SOJOURN_JOB; sleep 0.3; {record.note('-')}"
    files = "--output", f"{record.name}-%A-%3a"
    array = submit(pool, f"{script}; [ $SOJOURN_ARRAY_INDEX != 7 ]", "--array", "1-9:2%2", "--hold", *files)
    after = submit(pool, record.note("after"), "--after", array)
    never = submit(pool, record.note("never"), "--after-ok", array)
    chained = submit(pool, record.note("chained"), "--after", never)
    follower = pool.begin("h3", "sojourn", "logs", "--follow", submit(pool, "echo late", "--after", after), user="user1")
    assert "release" in sojourn(pool, "why", array).stdout
    assert record.lines() == []
    sojourn(pool, "release", array)
    sojourn(pool, "wait", array, expect=1)
    sojourn(pool, "wait", after)
    *elements, last = record.lines()
    assert (sorted(line for line in elements if line != "-"), last) == (["+1", "+3", "+5", "+7", "+9"], "after")
    assert max(accumulate(-1 if line == "-" else 1 for line in elements)) <= 2
    assert (pool.shared / f"{record.name}-{array}-007").read_text() == f"{array}i7\n"
    assert follower.communicate(timeout=60)[0] == b"late\n"
    assert f"waits for {array} to succeed" in sojourn(pool, "why", never).stdout
    assert "can never start" in sojourn(pool, "why", chained).stdout
    sojourn(pool, "cancel", never)
    sojourn(pool, "wait", never, expect=143)
    sojourn(pool, "wait", chained)
    assert record.lines()[-2:] == ["after", "chained"]
