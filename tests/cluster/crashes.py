"""Jobs with --restart whose hosts lose power, for the tests that compare them with undisturbed runs."""

import secrets

from sojourn.model.reasons import HELD_CODES
from tests.cluster.lab import until


class CrashedJob:
    """A job in a folder of its own. Its home is h1, which also has the balancer, unless `home` names another."""

    def __init__(self, lab, *command, parent=None, on="h2", home="h1", options=(), before="true"):
        self.lab, self.home, self.folder = lab, home, f"{parent or lab.shared}/{secrets.token_hex(4)}"
        lab.sh(home, "mkdir", self.folder, user="user1")
        self.sh(before)
        self.id = self.run(*command, on=on, options=options)

    def run(self, *command, on, options):
        run = "sojourn", "run", "--detach", "--restart", *(("--on", on) if on else ()), *options, "--", *command
        return self.lab.sh(
            self.home, "sh", "-c", 'cd "$0" && exec "$@"', self.folder, *run, user="user1"
        ).stdout.strip()

    def sh(self, script, host=None):
        return self.lab.sh(host or self.home, "sh", "-ec", f"cd {self.folder}; {script}", user="user1").stdout

    def show(self):
        return self.lab.show(self.id)

    def kinds(self):
        return [event["kind"] for event in self.show()["events"]]

    def await_checkpoint(self, after=0):
        def newest():
            tasks = self.show()["tasks"]
            whole = [[one["number"] for one in task["checkpoints"] if len(one["hosts"]) > 1] for task in tasks]
            return (number := min(max(numbers, default=0) for numbers in whole)) > after and number

        return until(newest, f"a checkpoint of {self.id} after number {after}")

    def await_lines(self, name, count):
        until(lambda: int(self.sh(f"cat {name} 2>/dev/null | wc -l")) >= count, f"{count} lines in {name}")

    def crash(self, host=None):
        """Cut the power of a host and switch it on again. Return once the job runs again."""
        before = self.show()
        self.lab.crash(host := host or before["host"])
        self.lab.boot(host)
        return self.await_restart(before["restores"])

    def await_restart(self, restores):
        def restarted():
            task = self.show()
            assert not any(reason["code"] in HELD_CODES for reason in task["reasons"]), task
            return task["restores"] > restores and task["state"] in ("running", "exited") and task

        return until(restarted, f"{self.id} to go on", 120)

    def await_hold(self):
        def held():
            return [one for one in self.show()["reasons"] if one["code"] in HELD_CODES]

        return until(held, f"{self.id} to be held")[0]

    def finish(self):
        self.lab.sh("h1", "sojourn", "wait", self.id, user="user1")
        return self.lab.logs_of(self.id)
