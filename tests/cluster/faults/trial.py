"""Plays cases one after another on one testbed, with one task for as long as that lives, and judges each.

The task goes to and fro between h2 and h3. h1 has the balancer, and is where the commands are typed.
"""

import json
import os
import random
import secrets
import signal
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

from sojourn.system.procfs import read
from sojourn_migrator.dump.precopy import can_write_protect
from sojourn_migrator.move.incoming import SOURCE_SILENCE_SECONDS
from tests.cluster.churning import set_moves
from tests.cluster.faults.fork_server import ForkServer
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.lab import PROGRAMS, until

_STATUSES = {"moved": {0}, "rolled-back": {1, 4}, "refused": {3}, "unknown": {5}}


class Tally:
    """The task. Its record is the judge: a gap would be lost work, and a repeat a second copy."""

    def __init__(self, lab, commands, host, *options):
        self._commands, self.file = commands, lab.shared / f"tally-{secrets.token_hex(4)}"
        self.job = commands.run("sojourn", "run", "--detach", "--on", host, "./tally", self.file.name, *options).strip()
        self.last_words = ""  # that it may note if it is lost
        until(lambda: self.file.exists() and self.record(), "the task to begin")

    def record(self):
        text = self.file.read_text()
        text = text[: text.rfind("\n") + 1].removesuffix(self.last_words)
        for expected, line in enumerate(text.splitlines()):
            assert line.strip() == str(expected), f"its record has {line.strip()!r} in place of {expected}"
        return text

    def shout(self):
        """Make the task's next line of output so long that it needs a new block of the disk."""
        with open(draft := self.file.with_suffix(".draft"), "w") as file:
            os.fchown(file.fileno(), self.file.stat().st_uid, -1)
        draft.rename(self.file.with_suffix(".shout"))

    def finish(self):
        self.file.with_suffix(".stop").touch()
        self._commands.run("sojourn", "wait", self.job, expect=7)
        assert self._commands.run("sojourn", "logs", self.job) == self.record()

    def has_gone_on(self):
        """A condition: that from now it has counted for long enough to check all its memory."""
        before = self.record().count("\n")
        return lambda: self.record().count("\n") > before + 4


class Trial:
    def __init__(self, lab):
        self._lab, self.commands, self._tracker = lab, ForkServer(lab, "h1", "user1"), "auto"
        self.hosts = {name: Host(lab, name) for name in ("h2", "h3")}
        self._ended = defaultdict(list)  # jobs, by their last host
        lab.compile(PROGRAMS / "tally.c")
        self._start("h2")

    def play(self, case):
        """Returns what came of the task: moved, stayed or lost."""
        try:
            return self._play(case)
        except Exception as error:
            error.add_note(f"To play it again: make faults FAULTS={case}")
            raise

    def finish(self):
        self.tally.finish()
        self._ended[self.holder].append(self.tally.job)
        self._await_tidy(None)

    def renew(self):
        self.finish()
        self._start(self.holder)

    def _start(self, host):
        self.tally, self.holder = Tally(self._lab, self.commands, host), host

    def _play(self, case):
        if case.mode != "stop" and (tracker := "hashes" if case.mode == "hashes" else "auto") != self._tracker:
            set_moves(self._lab, f'tracker = "{tracker}"', self.hosts)
            self._tracker = tracker
        job, (other,) = self.tally.job, set(self.hosts) - {self.holder}
        sides = {"source": self.hosts[self.holder], "destination": self.hosts[other]}
        mode, began_at = "stop" if case.mode == "stop" else "pre-copy", time.time()
        begin = partial(self.commands.begin, "migrate", "--json", "--mode", mode, job, other)
        with paused_at(case.step, sides, job, begin) as migrate:
            if case.step == "copying":
                watched = " uw " in read(f"/proc/{sides['source'].tally_pid(job)}/smaps")
                assert watched == (case.mode == "protection" and can_write_protect()), "another tracker is at work"
            repair = self._strike(case, sides, migrate)
        if repair:
            try:
                self._endure(case, migrate)
            finally:
                repair()
        fate = self._settle(case, sides, migrate, began_at)
        if fate == "lost":
            self._start(other)
        return fate

    def _strike(self, case, sides, migrate):
        """Cause the fault. If it is a lasting one, return the function that repairs it."""
        lab, job = self._lab, self.tally.job
        side, _, part = case.victim.partition("-")
        host = sides.get(side)
        match case.harm, part:
            case "interrupt", _:
                return migrate.interrupt()
            case "corrupt", _:
                return print("Corrupted", host.corrupt(job, random.Random(case.seed)))
            case "kill", "criu":
                self.tally.last_words = "damaged: connection\n" * _may_be_lost(case)
                return host.kill_criu(job)
            case "kill" | "stop", _:
                daemon = partial(lab.daemon, host.name, part) if host else partial(lab.daemon, "h1", "balancer")
                daemon(case.harm)
                return partial(daemon, "start" if case.harm == "kill" else "cont")
            case "crash", _:
                lab.crash(host.name)
                return partial(lab.boot, host.name)
            case "cut", _:
                lab.cut(host.name)
                return partial(lab.heal, host.name)
            case "deafen", _:
                host.deafen(*set(sides.values()) - {host})
                return host.hear
            case "fill", _:
                host.fill()
                self.tally.shout()
                return host.make_room
        raise ValueError(case)

    def _endure(self, case, migrate):
        """While the fault lasts, `migrate` still ends, and the task runs unless it may be in doubt or gone."""
        if case.outage == "brief" and not _spares_the_connection(case):
            return
        began = time.monotonic()
        migrate.result()
        gone_on, excused = self.tally.has_gone_on(), _may_be_in_doubt(case) or _may_be_lost(case)
        until(lambda: gone_on() or (excused and self._shown()["state"] == "unknown"), "it to go on, or to be unknown")
        if case.outage == "longest" and not _spares_the_connection(case):
            time.sleep(max(0.0, began + SOURCE_SILENCE_SECONDS + 5 - time.monotonic()))

    def _settle(self, case, sides, migrate, began_at):
        tally, (status, stdout, stderr) = self.tally, migrate.result()
        print(f"migrate exited {status}. {stderr}")

        def history():
            moves = self.commands.begin("sojourn", "moves", "--json").result()[1]
            return [move for move in json.loads(moves or "[]") if move["started_at"] >= began_at]

        (move,) = until(history, "the move's outcome")
        arrived = move["outcome"] == "moved"
        self.holder, gone_on = sides["destination" if arrived else "source"].name, tally.has_gone_on()

        def settled():
            task = self._shown()
            assert task["state"] != "exited", task
            is_there = task["host"] == self.holder and (task["state"] == "lost" or gone_on())
            return is_there and task["state"] in ("running", "lost") and task["state"]

        if lost := until(settled, f"the task to run on {self.holder}") == "lost":
            assert _may_be_lost(case), f"it is lost: {self._shown()['reasons']}"
            assert case.harm != "crash" or sides[case.victim].name == self.holder, "it is lost with another host"
            self._ended[self.holder].append(tally.job)
        self._await_tidy(None if lost else tally.job)
        self._check_output(lost)

        assert arrived or not _must_arrive(case), move
        assert not arrived or not _must_stay(case), move
        assert arrived or move["reasons"], move
        if status != -signal.SIGINT:
            assert stdout, f"migrate exited {status}: {stderr}"
            said = json.loads(stdout)["outcome"]
            assert status in _STATUSES[said]
            assert said == move["outcome"] or (said == "unknown" and not _spares_the_connection(case)), stdout
        assert self._lab.complaints() == []
        return "lost" if lost else "moved" if arrived else "stayed"

    def _shown(self):
        status, stdout, _ = self.commands.begin("sojourn", "show", "--json", self.tally.job).result()
        return json.loads(stdout) if status == 0 else {"state": None, "host": None}

    def _check_output(self, lost):
        """A lost task's last lines may not have reached the disk."""
        due = "" if lost else self.tally.record().rstrip("\n").rpartition("\n")[0]

        def is_whole():
            output = self.commands.begin("sojourn", "logs", self.tally.job).result()
            assert self.tally.record().startswith(output[1]), "its output is not its record"
            return output[0] == 0 and output[1].startswith(due)

        until(is_whole, "all its output")

    def _await_tidy(self, job):
        def leftovers():
            found = [f"shared {path.name}" for path in self._lab.shared.glob(".sojourn-*")]
            for name, host in self.hosts.items():
                found += host.leftovers(job if name == self.holder else None, self._ended[name])
            return found

        with suppress(AssertionError):
            return until(lambda: not leftovers(), "")
        raise AssertionError(f"It has left {leftovers()}")


def _spares_the_connection(case):
    """Return whether the migrators still reach each other. If so, the fault can last for the whole move."""
    return case.harm in ("fill", "corrupt") or case.victim.endswith(("monitor", "balancer", "criu", "migrate"))


def _may_be_in_doubt(case):
    return case.between("sent", "resuming") and not _spares_the_connection(case)


def _may_be_lost(case):
    """Return whether the task may die, with the host that has the right to run it or with CRIU inside the dump."""
    return {
        "crash-source": case.between(last="handed-over"),
        "crash-destination": case.between("accepted"),
        "kill-source-criu": case.between("dumping", "written"),
    }.get(case.fault, False)


def _must_arrive(case):
    return case.between("resumed") or case.victim.endswith(("monitor", "balancer", "migrate"))


def _must_stay(case):
    return {
        "corrupt-source": case.step == "dumped",
        "corrupt-destination": case.step == "sent",
        "kill-source-criu": case.between(last="written"),
        "kill-destination-criu": True,
        "kill-source-migrator": case.between(last="sealed"),
        "crash-source": case.between(last="sealed"),
        # Before that it has heard nothing of the move, and may be back in time.
        "kill-destination-migrator": case.between("reserved", "handed-over"),
        "crash-destination": case.between("reserved", "handed-over"),
    }.get(case.fault, False)
