"""Checkpoints share their unchanged pages, their copies are kept whole, and a schedule that slips is announced."""

import re

from tests.cluster.crashes import CrashedJob
from tests.cluster.lab import BY_HAND, until

CHECKPOINTS, MIB = "/var/lib/sojourn/migrator/checkpoints", 1 << 20
# At each gate it rewrites 1 MiB of scattered pages in its memory, and of a file in its /tmp. It checks both at the end.
REWRITER = """
import os, random, sys, time
def rewrite(dice, *targets):
    for at in dice.sample(range(0, 48 << 20, 4096), 256):
        page = dice.randbytes(4096)
        for target in targets: target(at, page)
def into(data): return lambda at, page: data.__setitem__(slice(at, at + 4096), page)
dice, fd, rounds = random.Random(1), os.open("/tmp/data", os.O_RDWR | os.O_CREAT), 0
memory = bytearray(dice.randbytes(48 << 20)); os.write(fd, memory)
while not os.path.exists("go"):
    if os.path.exists(f"round{rounds}"):
        rewrite(dice, into(memory), lambda at, page: os.pwrite(fd, page, at))
        rounds += 1; print("done", rounds, flush=True)
    time.sleep(0.02)
dice = random.Random(1); expected = bytearray(dice.randbytes(48 << 20))
for _ in range(rounds): rewrite(dice, into(expected))
print("intact" if memory == expected == os.pread(fd, 48 << 20, 0) else "corrupt")
"""


class Rewriter(CrashedJob):
    def __init__(self, lab):
        super().__init__(lab, "python3", "-c", REWRITER)
        self.rounds = 0

    def checkpoint(self):
        self.sh(f"touch round{self.rounds}")
        self.rounds += 1
        self.lab.await_output(self.id, f"done {self.rounds}\n")
        return self.lab.ask("h1", "sojourn", "checkpoint", self.id)[0]

    def stored_bytes(self, host):
        return int(self.lab.sh(host, "sh", "-c", f"du -scb {CHECKPOINTS}/packs/{self.id}* | tail -1").stdout.split()[0])

    def damage(self, host, checkpoint, only_its_own):
        """Overwrite a few bytes of its largest pack, or of the largest that the checkpoint before it does not share."""
        find = f"find {CHECKPOINTS}/packs/*{checkpoint['digest']} -type f -links {'1' if only_its_own else '+0'}"
        path = max(self.lab.sh(host, "sh", "-c", f"{find} -printf '%12s %p\\n'").stdout.splitlines()).split()[1]
        self.lab.sh(host, "sh", "-c", f"printf damage | dd of={path} bs=1 seek=500 conv=notrunc")
        return path

    def assert_intact(self):
        self.sh("touch go")
        assert self.finish().endswith(f"done {self.rounds}\nintact\n")


def received_bytes(lab, host):
    return int(lab.sh(host, "cat", "/sys/class/net/eth0/statistics/rx_bytes").stdout)


def test_only_what_has_changed_is_stored_and_sent_and_the_space_stays_bounded(lab):
    job = Rewriter(lab)
    first = job.checkpoint()
    assert first["new_bytes"] == first["size_bytes"] > 96 * MIB
    before, second = received_bytes(lab, first["hosts"][1]), job.checkpoint()
    assert (second["hosts"], second["new_bytes"] < 6 * MIB) == (first["hosts"], True)
    assert received_bytes(lab, first["hosts"][1]) - before < 8 * MIB
    later = [job.checkpoint() for _ in range(24)]
    assert sum(one["new_bytes"] for one in later) > first["size_bytes"] / 2
    bound = 1.5 * first["size_bytes"]
    until(lambda: max(job.stored_bytes(host) for host in first["hosts"]) < bound, "the old packs to go")
    job.crash()
    job.assert_intact()


def test_a_damaged_pack_is_named_and_replaced_from_the_other_copy(lab):
    job = Rewriter(lab)
    first = job.checkpoint()
    path = job.damage("h2", first, only_its_own=False)
    job.checkpoint()
    (event,) = until(lambda: [one for one in job.show()["events"] if one["kind"] == "checkpoint-damaged"], "the event")
    assert f"the checksum of its pack {path} is wrong" in event["message"]
    read = lambda host: lab.sh(host, "md5sum", path, expect=None).stdout  # noqa: E731
    until(lambda: read("h2") == read(first["hosts"][1]), "the copy to be mended")
    job.crash()
    job.assert_intact()


def test_if_every_copy_of_the_last_checkpoint_is_damaged_the_one_before_serves(lab):
    job = Rewriter(lab)
    job.checkpoint()
    second = job.checkpoint()
    for host in second["hosts"]:
        job.damage(host, second, only_its_own=True)
    events = {one["kind"]: one["message"] for one in job.crash()["events"]}
    assert "its checkpoint 2 is unusable" in events["fell-back"]
    assert "is damaged" in events["fell-back"]
    until(lambda: "from checkpoint 1" in job.show()["events"][-1]["message"], "the restore to be reported")
    job.assert_intact()


def test_a_manual_restore_names_the_damage_and_takes_the_checkpoint_before(lab):
    job = Rewriter(lab)
    job.checkpoint()
    second = job.checkpoint()
    lab.sh("h1", "sojourn", "cancel", job.id)
    paths = [job.damage(host, second, only_its_own=True) for host in second["hosts"]]
    done = lab.sh("h1", "sojourn", "restore", job.id)
    assert (paths[0] in done.stderr, "goes on from checkpoint 1" in done.stdout) == (True, True)
    lab.await_output(job.id, "done 2")
    job.assert_intact()


def test_copies_avoid_the_tasks_failure_domain_and_are_made_again_when_one_is_lost(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=4, config=BY_HAND + '[hosts."h[23]"]\nfailure_domain = "room 1"\n')
    job = Rewriter(lab)
    assert job.checkpoint()["hosts"] == ["h2", "h4"]
    lab.crash("h4")
    until(lambda: job.show()["checkpoints"][0]["hosts"] == ["h2", "h4", "h1"], "another copy")
    lab.crash("h2")
    until(lambda: job.show()["state"] == "unknown", "the silence")
    for host in ("h2", "h4"):
        lab.sh("h1", "sojourn", "forget", host, expect=None)
    job.await_restart(0)
    job.assert_intact()
    assert "restored" in job.kinds()


def test_a_schedule_that_cannot_be_kept_is_announced_by_run_ps_and_the_feeds(lab):
    script = "exec 3</dev/fuse; until [ -e unsaved.go ]; do sleep .05; done; exec 3<&-; exec sleep 600"
    options = "--name", "unsaved", "--checkpoint-every", "1s"
    client = lab.begin("h1", "sojourn", "run", *options, "--", "sh", "-c", script, text=True)
    assert re.search("--checkpoint-every 1.* is not being kept.*/dev/fuse", client.stderr.readline())
    listing = until(lambda: "UNSAVED" in (done := lab.sh("h1", "sojourn", "ps")).stdout and done, "ps to say so")
    assert "has had no checkpoint for" in listing.stderr
    metrics = (
        "python3",
        "-c",
        "import urllib.request as r; print(r.urlopen('http://127.0.0.1:7420/metrics').read().decode())",
    )
    until(lambda: "sojourn_tasks_unsaved 1.0" in lab.sh("h1", *metrics).stdout, "the feeds to say so")
    (lab.shared / "unsaved.go").touch()
    until(lambda: "sojourn_tasks_unsaved 0.0" in lab.sh("h1", *metrics).stdout, "a checkpoint")
    assert "UNSAVED" not in lab.sh("h1", "sojourn", "ps").stdout
    lab.sh("h1", "sojourn", "cancel", "unsaved")


def test_a_checkpoint_is_restored_although_moves_are_audited(own_lab, tmp_path):
    job = Rewriter(own_lab.open(tmp_path, config=BY_HAND + '[moves]\naudit = true\nmode = "pre-copy"\n'))
    job.checkpoint()
    job.crash()
    job.assert_intact()
    until(lambda: "restored" in job.kinds(), "the restore to be reported", 10)


def test_a_checkpoint_without_a_second_copy_is_announced_and_the_last_with_one_is_kept(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2)
    job = lab.start("sleep", "600")
    lab.sh("h1", "sojourn", "checkpoint", job)
    lab.sh("h2", "mount", "-t", "tmpfs", "-o", "size=64k,mode=700", "small", CHECKPOINTS)
    for _ in range(3):
        lab.sh("h1", "sojourn", "checkpoint", job)
    task = lab.show(job)
    assert re.search("no second copy.*h2 took none: It has only", task["reasons"][0]["message"])
    assert [one["number"] for one in task["checkpoints"]] == [1, 3, 4]
    assert "no checkpoint with a second copy" in lab.sh("h1", "sojourn", "ps").stderr
    lab.sh("h2", "umount", "--lazy", CHECKPOINTS)
    until(lambda: not lab.show(job)["unsaved_since"], "the second copy", 120)


def test_a_copy_that_has_vanished_is_made_again(lab):
    job = lab.start("sleep", "600")
    host = lab.ask("h1", "sojourn", "checkpoint", job)[0]["hosts"][1]
    lab.sh(host, "sh", "-c", f"rm -r {CHECKPOINTS}/{job}* {CHECKPOINTS}/packs/{job}*")
    until(lambda: job in lab.sh(host, "ls", CHECKPOINTS).stdout, "the new copy", 120)
    lab.sh("h1", "sojourn", "cancel", job)
