"""The steps of the demo: start the hosts, overload one, let an owner return, and compare the results."""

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
from sojourn_testbed.dashboard_proxy import proxy_dashboard
from sojourn_testbed.demo import programs, workload_run
from sojourn_testbed.demo.programs import Program
from sojourn_testbed.demo.view import View
from sojourn_testbed.demo.workload_run import FIRST_HOST, FOLDER, USER, ClusterState

_HOSTS, _SHARE = 3, 0.5
_CPU_SECONDS = 5.5  # for each program, so that six of them take about a minute on half a core
_OWNED_HOST, _BUSY_LOOPS = "h2", 4
_SPREAD_SECONDS = 3.0  # How long the balanced state is shown before the owner returns. The programs must outlast it.
_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 600.0


def run_demo() -> None:
    require_root()
    if missing := programs.missing_commands():
        raise SojournError(f"The demo runs {', '.join(missing)}, which this machine lacks. Install that first.")
    view, name = View(), f"demo-{secrets.token_hex(3)}"
    pool, unbalanced = Cluster(name), Cluster(f"{name}-baseline")
    with ExitStack() as cleanup:
        cleanup.callback(unbalanced.down)
        cleanup.callback(pool.down)
        view.say(f"Starting {_HOSTS} hosts of half a core each, and one more for the same work without balancing.")
        pool.up(_HOSTS, _SHARE)
        # Take the next core in turn, so that two cores hold the four half-core hosts.
        unbalanced.up(1, _SHARE, first_core=_HOSTS)
        address = f"http://127.0.0.1:{cleanup.enter_context(proxy_dashboard(Layout(name)))}/"
        view.say(f"The dashboard is at {address}", "bold")
        work = programs.calibrated(_CPU_SECONDS)
        size = f"about {_CPU_SECONDS:g} CPU seconds each"
        view.say(f"{USER} starts {len(work)} programs, of {size}, all on {FIRST_HOST}:")
        for program in work:
            view.say(f"  {program.name:7}{program.purpose}")
        view.say(f"Each writes to a file in {FOLDER}, a folder that only {FIRST_HOST} has.")
        view.say("")
        with view:
            with ThreadPoolExecutor() as threads:
                starting = threads.submit(workload_run.start, pool, work)
                starting_pinned = threads.submit(workload_run.start, unbalanced, work, "--pin")
                starting.result()
                starting_pinned.result()
            balanced, baseline = _watch(pool, unbalanced, view, cleanup)
        _compare(pool, unbalanced, work, balanced, view)
        times = f"With balancing: {balanced.seconds:.1f} s. Without: {baseline.seconds:.1f} s"
        view.say(f"{times}, which is {baseline.seconds / balanced.seconds:.1f} times as long.", "bold")
        if sys.stdin.isatty() and sys.stdout.isatty():
            view.say(f"The dashboard stays at {address} until you press Enter.")
            sys.stdin.readline()


def _watch(pool: Cluster, unbalanced: Cluster, view: View, cleanup: ExitStack) -> tuple[ClusterState, ClusterState]:
    deadline, owner_due = time.monotonic() + _TIMEOUT_SECONDS, None
    owner: subprocess.Popen[bytes] | None = None
    state = workload_run.read_state(pool)
    while not state.all_ended:
        view.show(state, workload_run.read_state(unbalanced))
        # Do not wait for equal counts. A pipeline weighs more than one process, so the counts may become equal only as
        # the programs end.
        if owner_due is None and all(state.live_on(host.host) for host in state.hosts):
            view.event("The programs have spread to every host.", "bold")
            owner_due = time.monotonic() + _SPREAD_SECONDS
        if owner is None and owner_due is not None and time.monotonic() > owner_due:
            view.event(f"The owner of {_OWNED_HOST} comes back, and starts {_BUSY_LOOPS} busy processes.", "bold red")
            owner = _start_owner(pool)
            cleanup.callback(_stop_owner, owner)
        _pause(deadline)
        state = workload_run.read_state(pool)
    if owner:
        _stop_owner(owner)

    view.show(state, baseline := workload_run.read_state(unbalanced))
    if not baseline.all_ended:
        view.event("All programs have ended. The unbalanced run, which began at the same time, has not.", "bold")
    while not baseline.all_ended:
        _pause(deadline)
        view.show(state, baseline := workload_run.read_state(unbalanced))
    return state, baseline


def _pause(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise SojournError(f"The programs have not finished after {_TIMEOUT_SECONDS:.0f} s.")
    time.sleep(_POLL_SECONDS)


def _start_owner(pool: Cluster) -> "subprocess.Popen[bytes]":
    script = "trap 'kill $spinners' TERM; " + 'while :; do :; done & spinners="$spinners $!"; ' * _BUSY_LOOPS + "wait"
    command = pool.argv(_OWNED_HOST, ["sh", "-c", script], "user2")
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)


def _stop_owner(owner: "subprocess.Popen[bytes]") -> None:
    owner.terminate()
    owner.wait()


def _compare(pool: Cluster, unbalanced: Cluster, work: list[Program], state: ClusterState, view: View) -> None:
    with ThreadPoolExecutor(len(work)) as threads:
        results = list(threads.map(lambda one: [workload_run.result(run, one) for run in (pool, unbalanced)], work))
    tasks = {task.name: task.task for task in state.tasks}
    moves = [move for move in state.moves if move.outcome == MoveOutcome.MOVED]
    moves.sort(key=lambda move: move.started_at)
    table = Table(
        "program", "hosts", f"file on {FIRST_HOST}", "size", "against the undisturbed run", box=None, header_style="dim"
    )
    wrong = []
    for program, (moved, undisturbed) in zip(work, results, strict=True):
        route = [FIRST_HOST, *(move.destination for move in moves if move.task == tasks[program.name])]
        if status := moved[0] or undisturbed[0]:
            verdict = f"FAILED with status {status}"
        else:
            verdict = "identical" if moved == undisturbed else "DIFFERENT"
        if status or moved != undisturbed:
            wrong.append(program.name)
        table.add_row(program.name, " > ".join(route), program.output_file, format_size(len(moved[1])), verdict)
    view.console.print("", table, "")
    if wrong:
        raise SojournError(f"These programs failed, or differ from the undisturbed run: {', '.join(wrong)}.")
    others = [host.host for host in state.hosts if host.host != FIRST_HOST]
    if strays := [host for host in others if workload_run.has_folder(pool, host)]:
        raise SojournError(f"{FOLDER} should be only on {FIRST_HOST}, but is on {' and '.join(strays)} too.")
    view.say(f"All results are in {FOLDER} on {FIRST_HOST}. {' and '.join(others)} have no such folder.")
    if not moves:
        raise SojournError("No program moved, so nothing was balanced. `sojourn doctor` may say why.")
    if not any(move.source == _OWNED_HOST for move in moves):
        view.say(f"No program left {_OWNED_HOST} when its owner got busy.", "yellow")
