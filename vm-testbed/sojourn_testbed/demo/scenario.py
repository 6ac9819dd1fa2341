"""The demo from top to bottom: set up, crowd one host, bring an owner back, and compare."""

import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from rich.table import Table

from sojourn.errors import SojournError
from sojourn.model.moves import MoveOutcome
from sojourn.text import format_size
from sojourn_testbed.base.layout import Layout, require_root
from sojourn_testbed.cluster import Cluster
from sojourn_testbed.dashboard_proxy import window
from sojourn_testbed.demo import programs, workload_run
from sojourn_testbed.demo.programs import Program
from sojourn_testbed.demo.view import View
from sojourn_testbed.demo.workload_run import FIRST_HOST, USER, Sight

_HOSTS, _SHARE = 3, 0.5
_CPU_SECONDS = 5.5  # for each program: six of them on half a core take about a minute
_OWNED_HOST, _SPINNERS = "h2", 4
_SPREAD_SECONDS = 3.0  # how long the spread is on show before the owner comes; the programs must outlast it
_LOOK_SECONDS = 0.5
_MOST_SECONDS = 600.0


def play() -> None:
    require_root()
    if missing := programs.missing_commands():
        raise SojournError(f"The demo runs {', '.join(missing)}, which this machine lacks. Install that first.")
    view, name = View(), f"demo-{secrets.token_hex(3)}"
    pool, lone = Cluster(name), Cluster(f"{name}-baseline")
    with ExitStack() as cleanup:
        cleanup.callback(lone.down)
        cleanup.callback(pool.down)
        view.say(f"Starting {_HOSTS} hosts of half a core each, and a lone one for the same work without balancing.")
        pool.up(_HOSTS, _SHARE)
        lone.up(1, _SHARE, first_core=_HOSTS)  # the next core in turn, so two cores hold four halves
        address = f"http://127.0.0.1:{cleanup.enter_context(window(Layout(name)))}/"
        view.say(f"The dashboard is at {address}", "bold")
        work = programs.calibrated(_CPU_SECONDS)
        view.say(
            f"{USER} starts {len(work)} programs, of about {_CPU_SECONDS:g} CPU seconds each, all on {FIRST_HOST}:"
        )
        for program in work:
            view.say(f"  {program.name:7}{program.purpose}")
        view.say("")
        with view:
            with ThreadPoolExecutor() as threads:
                for starting in (
                    threads.submit(workload_run.start, pool, work),
                    threads.submit(workload_run.start, lone, work, "--pin"),
                ):
                    starting.result()
            balanced, baseline = _watch(pool, lone, view, cleanup)
        _compare(pool, lone, work, balanced, view)
        view.say(
            f"With balancing: {balanced.seconds:.1f} s. Without: {baseline.seconds:.1f} s, "
            f"which is {baseline.seconds / balanced.seconds:.1f} times as long.",
            "bold",
        )
        if sys.stdin.isatty() and sys.stdout.isatty():
            view.say(f"The dashboard stays at {address} until you press Enter.")
            sys.stdin.readline()


def _watch(pool: Cluster, lone: Cluster, view: View, cleanup: ExitStack) -> tuple[Sight, Sight]:
    deadline, owner_due = time.monotonic() + _MOST_SECONDS, None
    owner: subprocess.Popen[bytes] | None = None
    sight = workload_run.look(pool)
    while not sight.over:
        view.show(sight, workload_run.look(lone))
        # Not equal counts: a pipeline weighs more than one process, so those may come only as the programs end.
        if owner_due is None and all(sight.live_on(host.host) for host in sight.hosts):
            view.event("The programs have spread to every host.", "bold")
            owner_due = time.monotonic() + _SPREAD_SECONDS
        if owner is None and owner_due is not None and time.monotonic() > owner_due:
            view.event(f"The owner of {_OWNED_HOST} comes back, and starts {_SPINNERS} busy processes.", "bold red")
            owner = _start_owner(pool)
            cleanup.callback(_stop_owner, owner)
        _pause(deadline)
        sight = workload_run.look(pool)
    if owner:
        _stop_owner(owner)

    view.show(sight, baseline := workload_run.look(lone))
    if not baseline.over:
        view.event("All have ended. Waiting for the run without balancing, which began at the same time.", "bold")
    while not baseline.over:
        _pause(deadline)
        view.show(sight, baseline := workload_run.look(lone))
    return sight, baseline


def _pause(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise SojournError(f"The programs have not finished after {_MOST_SECONDS:.0f} s.")
    time.sleep(_LOOK_SECONDS)


def _start_owner(pool: Cluster) -> "subprocess.Popen[bytes]":
    script = "trap 'kill $spinners' TERM; " + 'while :; do :; done & spinners="$spinners $!"; ' * _SPINNERS + "wait"
    command = pool.argv(_OWNED_HOST, ["sh", "-c", script], "user2")
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)


def _stop_owner(owner: "subprocess.Popen[bytes]") -> None:
    owner.terminate()
    owner.wait()


def _compare(pool: Cluster, lone: Cluster, work: list[Program], sight: Sight, view: View) -> None:
    with ThreadPoolExecutor(len(work)) as threads:
        results = list(
            threads.map(lambda program: (workload_run.result(pool, program), workload_run.result(lone, program)), work)
        )
    tasks = {task.name: task.task for task in sight.tasks}
    moves = sorted(
        (move for move in sight.moves if move.outcome == MoveOutcome.MOVED), key=lambda move: move.started_at
    )
    table = Table("program", "hosts", "output", "against the undisturbed run", box=None, header_style="dim")
    wrong = []
    for program, (moved, undisturbed) in zip(work, results, strict=True):
        route = [FIRST_HOST, *(move.destination for move in moves if move.task == tasks[program.name])]
        if status := moved[0] or undisturbed[0]:
            verdict = f"FAILED with status {status}"
        else:
            verdict = "identical" if moved == undisturbed else "DIFFERENT"
        if verdict != "identical":
            wrong.append(program.name)
        table.add_row(program.name, " > ".join(route), format_size(len(moved[1])), verdict)
    view.console.print("", table, "")
    if wrong:
        raise SojournError(f"The results of {', '.join(wrong)} are not those of a good, undisturbed run.")
    if not moves:
        raise SojournError("No program moved, so nothing was balanced. `sojourn doctor` may say why.")
    if not any(move.source == _OWNED_HOST for move in moves):
        view.say(f"No program left {_OWNED_HOST} when its owner got busy.", "yellow")
