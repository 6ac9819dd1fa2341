"""Memory and swap under pure cgroup v2 and systemd-oomd, on guests with 1 GiB of memory and 512 MiB of swap."""

import shutil

import pytest

from tests.cluster.guests import until
from tests.cluster.lab import PROGRAMS

POD = "/sys/fs/cgroup/sojourn/{}.0-*"
# systemd-oomd watches the owner's program as Debian has it watch each user's session.
OWNER = (
    "systemd-run --slice=user.slice --unit=owner -p ManagedOOMMemoryPressure=kill -p ManagedOOMMemoryPressureLimit=50% "
    "python3 -c 'import time\nmemory = bytearray(b\"x\") * (200 << 20)\nwhile True: memory[::4096]; time.sleep(0.5)'"
)


def start_grower(guests, host, name, mib, *options):
    shutil.copyfile(PROGRAMS / "grower.py", guests.shared / "grower.py").chmod(0o644)
    return guests.start("python3", "grower.py", name, str(mib), on=host, user="user1", options=options)


def test_a_guest_without_a_limit_is_throttled_and_checkpointed_before_the_owner_suffers(guests):
    guests.script("h2", f"systemctl is-active systemd-oomd; {OWNER}")
    job = start_grower(guests, "h2", "endless", 2000, "--pin")
    try:
        pod = POD.format(job)
        high, swap = guests.script("h2", f"cat {pod}/memory.high {pod}/memory.swap.max").split()
        assert int(high) < 1 << 30
        assert int(swap) <= 256 << 20
        until(lambda: guests.show(job)["state"] in ("checkpointed", "exited", "lost"), "the guest to go")
        shown = guests.show(job)
        assert shown["state"] == "checkpointed", shown
        assert "memory-short" in [event["kind"] for event in shown["events"]]
        assert guests.script("h2", "systemctl is-active owner") == "active"
    finally:
        guests.script("h2", f"sojourn cancel --now {job}; systemctl stop owner")


def test_a_guest_that_cannot_leave_is_killed_before_oomd_kills_an_owner_who_needs_its_memory(guests):
    """The owner's program fits into memory and swap with 250 MiB to spare, but not beside the guest's 400 MiB."""
    hold = (
        "import time; kept = open('/dev/kmsg'); memory = b'x' * (400 << 20); print('has', flush=True); time.sleep(9999)"
    )
    add_up = "awk '/MemAvailable|SwapFree/ {sum += $2} END {print sum}' /proc/meminfo"
    assert "Swap Monitored CGroups:\n\tPath: /\n" in guests.script("h2", "oomctl --no-pager dump")
    slow_mib = (int(guests.script("h2", add_up)) >> 10) - 250 - 500
    grow = (
        'import time\nmemory = [b"x" * (500 << 20)]\n'
        f'for _ in range({slow_mib // 2}): memory.append(b"x" * (2 << 20)); time.sleep(0.03)'
    )
    job = guests.start("python3", "-c", hold, on="h2", options=("--pin",))
    try:
        until(lambda: "has" in guests.logs_of(job), "the guest to have its memory")
        owner = f"systemd-run --slice=user.slice --unit=owner --wait -p RuntimeMaxSec=60 python3 -c '{grow}'"
        assert guests.script("h2", f"{owner} >&2 && echo unharmed") == "unharmed"
        until(lambda: guests.show(job)["state"] == "exited", "the guest's end to be known")
        assert "killed to free its" in guests.sh("h1", "sojourn", "why", job).stdout
    finally:
        guests.sh("h1", "sojourn", "cancel", "--now", job, expect=None)
        # The migrator would keep more memory free for ten minutes.
        guests.script("h2", "systemctl reset-failed owner || true; systemctl restart sojourn-migrator")


@pytest.mark.parametrize("tracker", ["auto", "hashes"])
def test_pages_in_swap_count_in_a_tasks_size_and_move_with_it(guests, tracker):
    """The pages are pushed out again and again during the move, so the tracker meets them on both sides of swap."""
    name, config = f"swapped-{tracker}", "/etc/sojourn/sojourn.toml"
    guests.script("h1", f"cp {config} /root/saved.toml; printf '\\n[moves]\\ntracker = \"{tracker}\"\\n' >>{config}")
    try:
        job = start_grower(guests, "h1", name, 48)
        until(lambda: "grown" in guests.logs_of(job), "the task to have its memory")
        enter, reclaim = f"cd {POD.format(job)}", "echo 64M >memory.reclaim"
        assert int(guests.script("h1", f"{enter}; {reclaim} || true; cat memory.swap.current")) > 32 << 20
        pushing = guests.begin("h1", "sh", "-c", f"{enter}; while [ -e memory.reclaim ]; do {reclaim}; sleep 0.2; done")
        assert guests.show(job)["memory_bytes"] > 48 << 20
        assert guests.migrate(job, "h2", "--mode", "pre-copy")["mode"] == "pre-copy"
        pushing.communicate()
        (guests.shared / f"{name}.stop").touch()
        guests.sh("h1", "sojourn", "wait", job)
        assert guests.logs_of(job) == "grown\nintact\n"
    finally:
        guests.script("h1", f"cat /root/saved.toml >{config}; rm /root/saved.toml")


def test_the_cpu_controller_is_off_again_once_the_host_has_no_task(guests):
    def has_controller():
        return "cpu" in guests.script("h1", "cat /sys/fs/cgroup/sojourn/cgroup.subtree_control || true").split()

    def root_has_controller():
        return "cpu" in guests.script("h1", "cat /sys/fs/cgroup/cgroup.subtree_control").split()

    def is_idle():
        return guests.script("h1", f"cat {POD.format(job)}/cpu.idle") == "1"

    until(lambda: not has_controller(), "earlier tasks to have gone")
    before = root_has_controller()
    job = guests.start("sleep", "9999", user="user1", options=("--pin",))
    assert has_controller()
    guests.sh("h1", "sojourn", "take")
    until(is_idle, "the guest to have idle priority")
    guests.sh("h1", "sojourn", "give-back")
    until(lambda: not is_idle(), "the guest to have its priority back")
    guests.sh("h1", "sojourn", "cancel", "--now", job)
    until(lambda: not has_controller(), "the controller to be turned off")
    until(lambda: root_has_controller() == before, "the root cgroup to be as it was")
