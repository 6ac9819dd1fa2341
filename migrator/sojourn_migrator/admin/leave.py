"""`sojourn leave`: drains this host, has its keys revoked, and removes what `init` or `join` added."""

import time
from contextlib import nullcontext, suppress
from pathlib import Path

import click

from sojourn.cli.hosts import watch_drain
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.config import paths, schema
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Members, Role
from sojourn.messages import commands
from sojourn.model.dependants import why_cannot_leave
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.admin import (
    criu_selftest,
    installed_files,
    keys,
    power_settings,
    programs,
    selinux_module,
    services,
    setup,
)
from sojourn_migrator.admin.installed_files import MembershipStage
from sojourn_migrator.home.server_processes import SERVERS_CGROUP
from sojourn_migrator.network import overlay
from sojourn_migrator.service.port_forward import FORWARDERS_CGROUP

_WITHOUT_TASKS = (FORWARDERS_CGROUP, SERVERS_CGROUP)

_CLEANUP_SECONDS = 40.0
_STATE = paths.STATE_FOLDER
_USER_DATA_FOLDERS = (_STATE / "left", _STATE / "criu-logs")


@click.command()
@click.option("--discard", is_flag=True, help="Leave even if that deletes the output or the checkpoints of jobs.")
@click.option("--force", is_flag=True, help="Leave without telling the balancer, and even if it runs on this host.")
def leave(discard: bool, force: bool) -> None:
    """Take this host out of its cluster. Needs root.

    Moves the host's tasks away, has its keys revoked, and removes what `init` or `join` added. Ends no running task,
    and is refused while the host is the home of a task.

    \b
        sojourn leave
    """
    setup.require_root("Leaving a cluster")
    if not (installed_files.FILE.exists() or paths.MEMBERS_FILE.exists()):
        click.echo("This host is in no cluster.")
        return
    local, inventory = schema.load().local, installed_files.HostInventory()
    stage, me, others, balancers = inventory.added.stage, None, [], []
    # With --force, a damaged members file or roster does not matter, since both are about to be deleted.
    with suppress(SojournError) if force else nullcontext():
        members = Members(paths.MEMBERS_FILE, paths.ROSTER_FILE, writes_roster=False)
        me = members.by_key(keys.public_key(Role.MIGRATOR) or "")
        others = [host for host in members.hosts() if host != (me.host if me else local.name)]
        balancers = [one.host for one in members.in_file() if one.role is Role.BALANCER]
    is_known = me is not None and bool(others) and stage is not MembershipStage.REVOKED
    if is_known and not force:
        keys.require_matching_name(local.name)
        if balancers == [local.name]:
            problem = f"The balancer runs here, and other hosts need it: {', '.join(others[:10])}."
            raise SojournError(f"{problem} Have them leave first, or forget them.", ErrorKind.REFUSED)
        if stage is not MembershipStage.LEAVING or _balancer_answers():
            _drain_and_deregister(local, discard, inventory)
    _require_empty(local, discard)
    services.stop(list(Role))
    _require_empty(local, discard)  # A task may have started meanwhile.
    _uninstall(local, inventory)
    click.echo(f"{local.name} has left the cluster, and what joining added is gone.")
    may_be_listed = is_known or stage is MembershipStage.ENROLLING or (force and not balancers)
    name = me.host if me else local.name
    if is_known and balancers == [name]:
        click.echo("The other hosts have no balancer now. `sojourn leave --force` takes each of them out.")
    elif inventory.added.stage is not MembershipStage.REVOKED and may_be_listed:
        click.echo(f"The balancer may still list it. Unless it is a copy, run `sojourn forget {name}` on a member.")


def _balancer_answers() -> bool:
    with suppress(SojournError):
        return Client().call(commands.GetStatus(), TASK_SECONDS).balancer is not None
    return False


def _drain_and_deregister(local: schema.LocalSection, discard: bool, inventory: installed_files.HostInventory) -> None:
    """Drain this host, and then have the balancer forget it, which revokes its keys."""
    client, host = Client(), local.name
    try:
        listing = client.call(commands.ListTasks(), TASK_SECONDS)
        if client.call(commands.GetStatus(), TASK_SECONDS).balancer is None:
            raise SojournError("The balancer does not answer.", ErrorKind.UNREACHABLE)
    except SojournError as error:
        raise SojournError(f"{error} To leave without telling the cluster, give --force.", error.kind) from None
    if problem := why_cannot_leave(host, listing.tasks):
        raise SojournError(problem, ErrorKind.REFUSED)
    _require_no_forwarder(local)
    _require_no_job_data(local, discard)
    client.call(commands.SetAvailability(host, "drain"), TASK_SECONDS)
    try:
        if any(task.host == host and not task.is_inactive for task in listing.tasks) or _live_pods(local):
            watch_drain(client, host)
        _await_cleanup(local)
        _require_empty(local, discard)
        inventory.record(stage=MembershipStage.LEAVING)
        deadline = time.monotonic() + _CLEANUP_SECONDS
        # A balancer that has just started waits a few seconds to hear from every host.
        while not client.call(commands.Forget(host, leaving=True), TASK_SECONDS).settled:
            if time.monotonic() > deadline:
                raise SojournError("The balancer has not finished yet. Run the command again.", ErrorKind.UNKNOWN)
    except SojournError as error:
        if error.is_unanswered and inventory.added.stage is MembershipStage.LEAVING:
            raise SojournError(f"{error} Run the command again.", error.kind) from None
        inventory.record(stage=MembershipStage.SETTLED)
        raise SojournError(f"{error} {host} stays drained until `sojourn undrain {host}`.", error.kind) from None
    inventory.record(stage=MembershipStage.REVOKED)


def _live_pods(local: schema.LocalSection) -> list[str]:
    """Return the names of the pods that still have a process. A pod's cgroups and folder have the same name."""
    groups = (*Cgroup(local.cgroup).children(), *Cgroup(local.keeper_cgroup).children())
    return sorted({group.name for group in groups if group.name not in _WITHOUT_TASKS and group.populated()})


def _await_cleanup(local: schema.LocalSection) -> None:
    """Wait for finished moves to be cleaned up. The old copy of a task that has moved takes a moment to go."""
    deadline = time.monotonic() + _CLEANUP_SECONDS
    while time.monotonic() < deadline and (_live_pods(local) or _names_in(_STATE / "migrator/journal/departures")):
        time.sleep(0.1)


def _require_empty(local: schema.LocalSection, discard: bool) -> None:
    if pods := _live_pods(local):
        tasks = ", ".join(name.rpartition("-")[0] for name in pods[:10])
        raise SojournError(f"{local.name} still has tasks: {tasks}. Let them end, or cancel them.", ErrorKind.REFUSED)
    _require_no_forwarder(local)
    _require_no_job_data(local, discard)


def _require_no_forwarder(local: schema.LocalSection) -> None:
    if overlay.forwarder_addresses():
        problem = f"A `sojourn forward`, or the main program of a pool of packet workers, runs on {local.name}."
        raise SojournError(f"{problem} Let it end first.", ErrorKind.REFUSED)


def _require_no_job_data(local: schema.LocalSection, discard: bool) -> None:
    """Refuse to leave, unless `discard` is set, while this host stores the output or checkpoints of jobs."""
    ended = set(_names_in(_STATE / "migrator/pods")) - set(_live_pods(local))
    checkpoints = [name for name in _names_in(_STATE / "migrator/checkpoints") if name != "packs"]
    if (ended or checkpoints) and not discard:
        problem = f"{local.name} still has job data (tasks with output: {len(ended)}; checkpoints: {len(checkpoints)})."
        advice = "`sojourn ps --all` lists them. To delete the data and leave, give --discard."
        raise SojournError(f"{problem} {advice}", ErrorKind.REFUSED)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*")]


def _uninstall(local: schema.LocalSection, inventory: installed_files.HostInventory) -> None:
    """Remove all that Sojourn has added to this host.

    installed.json is deleted last, so that `leave` can be run again after an interruption.
    """
    services.remove_units(inventory)
    power_settings.remove(inventory)
    selinux_module.remove(inventory)
    overlay.remove_all()
    (Cgroup(local.keeper_cgroup) / SERVERS_CGROUP).kill_and_wait()  # A server of home files outlasts its task a little.
    for group in (local.cgroup, local.keeper_cgroup):
        Cgroup(group).remove()
        for ancestor in Cgroup(group).parent.with_ancestors():
            ancestor.release("cpu")
            ancestor.release("memory")
    paths.MEMBERS_FILE.unlink(missing_ok=True)
    folders = [*(_STATE / role for role in Role), *_USER_DATA_FOLDERS, Path(commands.LOCAL_SOCKET).parent]
    for trial in _STATE.glob(f"{criu_selftest.FOLDER_PREFIX}*"):  # A self-test that was killed has left its pods.
        criu_selftest.cgroup_of(trial).kill_and_wait()
        criu_selftest.cgroup_of(trial).remove()
        folders.append(trial)
    folders += [paths.CRIU_FOLDER] if inventory.added.created_criu_folder else []
    # A task can nest folders deeper than shutil.rmtree can recurse.
    programs.run("rm", "-rf", "--one-file-system", "--", *map(str, folders))
    paths.ROSTER_FILE.unlink(missing_ok=True)
    keys.remove_users(inventory)
    programs.remove_links(inventory)
    _remove_settings(inventory.added.settings.encode())
    installed_files.FILE.unlink(missing_ok=True)
    for folder in (_STATE, paths.CONFIG_FILE.parent):
        with suppress(OSError):  # The folder stays if the administrator has put something in it.
            folder.rmdir()


def _remove_settings(settings: bytes) -> None:
    """Remove the settings that `join` appended to the configuration file.

    They stay if they have been edited, or if any text follows them, since that text might belong to their table.
    """
    with suppress(FileNotFoundError):
        if settings and (text := paths.CONFIG_FILE.read_bytes()).endswith(settings):
            if text == settings:
                paths.CONFIG_FILE.unlink()
            else:
                paths.CONFIG_FILE.write_bytes(text.removesuffix(settings))
