"""`sojourn logs`, `attach` and `wait`."""

import os
from collections.abc import Iterator
from contextlib import suppress

import click

from sojourn.cli import keyboard, output
from sojourn.cli.cp import say_what_is_left
from sojourn.cli.session import Detached, OutputFollower, Session, block_signals, exit_status_of, has_gone_back
from sojourn.cli.targets import Target, find_target
from sojourn.client.batch import LIVE_STATES, list_jobs
from sojourn.client.connection import TASK_SECONDS, Client, PacedClient
from sojourn.entry_point import say
from sojourn.errors import OWN_FAILURE_CODE, ErrorKind, SojournError
from sojourn.messages import batch, commands, task_requests
from sojourn.model.array_specs import indices_of
from sojourn.model.batch import element_id
from sojourn.model.jobs import JobFilter, JobInfo, JobState, WaitCause
from sojourn.model.tasks import TaskInfo

label_option = click.option("--label", "-l", is_flag=True, help="Begin each line with its task's number.")
escape_option = click.option(
    "--escape",
    metavar="KEY",
    default="^]",
    show_default=True,
    type=keyboard.parse_key,
    help="The key that detaches from the job, or none.",
)


def _output_tasks(target: Target) -> list[TaskInfo]:
    """Return the tasks whose output the user wants.

    A whole job's inner tasks are left out, because their output is relayed by a command inside the job.
    """
    return [task for task in target.tasks if target.is_task or not task.inner] or list(target.tasks)


def _say_where_output_is(client: Client, target: Target) -> None:
    """Say that the job has not started, or that its output goes to files. Raise an error if it has no output left."""
    job = None
    with suppress(SojournError):  # The output is still there while the balancer is down.
        job = next(iter(target.jobs(client)), None)
    if job and job.state in (JobState.HELD, JobState.QUEUED) and job.wait_cause is not WaitCause.NEVER_READY:
        say(f"sojourn: {job.job} has not started. {job.explanation}".strip())
    if job and (job.output or job.error):
        say(f"sojourn: {job.job} writes {_files_of(job)}.")
    elif not target.tasks:
        cause = "never started" if job and job.began_at is None else "ended more than jobs.keep_time ago"
        raise SojournError(f"{target.id} {cause}, and has no output.", ErrorKind.REFUSED)


def _files_of(job: JobInfo) -> str:
    paths = {"output": job.output, "errors": job.error}
    return " and ".join(
        f"its {what} to {os.fsdecode(os.path.join(job.folder, path))}" for what, path in paths.items() if path
    )


def run_and_exit(session: Session) -> None:
    """Run an attached session, and exit with the job's status, or with the status of detaching."""
    try:
        say_what_is_left(tasks := session.run())
        raise click.exceptions.Exit(exit_status_of(tasks))
    except Detached as detached:
        raise click.exceptions.Exit(detached.args[0]) from None


@click.command()
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@label_option
@click.argument("job")
def logs(job: str, follow: bool, label: bool) -> None:
    """Print a job's standard output and standard error.

    For an array, print those of one element after another. --label then begins each line with the element's index.

    \b
        sojourn logs --follow solve
    """
    client = PacedClient()
    target = find_target(client, job)
    if target.is_array:
        _copy_array(client, target, follow=follow, label=label)
        return
    tasks = _output_tasks(target)
    if asks_first := follow or not tasks or tasks[0].batch_identity:
        _say_where_output_is(client, target)
    if follow and tasks:
        OutputFollower(tasks, whole_job=not target.is_task, label=label).run()
        return
    merger = output.OutputMerger(label=label)
    merger.by_lines |= len(tasks) > 1
    for task in tasks:
        output.copy(task, merger, follow=False)
    if not asks_first and merger.is_empty:  # A job of `run` seldom has output files, and a silent balancer costs time.
        _say_where_output_is(client, target)


def _copy_array(client: Client, array: Target, *, follow: bool, label: bool) -> None:
    jobs = array.jobs(client)
    if jobs and (jobs[0].output or jobs[0].error):
        say(f"sojourn: the elements write to files. The first writes {_files_of(jobs[0])}.")
        if jobs[0].output and not follow:
            return
    gone = 0
    for index, element in sorted(_elements_with_output(jobs, follow)):
        try:
            tasks = _output_tasks(Target(element, client.call_retrying(commands.Find(element), say)))
        except SojournError as error:
            if error.kind is not ErrorKind.USAGE:
                raise
            gone += 1
            continue
        merger = output.OutputMerger(label=label, prefix=b"%d" % index)
        merger.by_lines |= len(tasks) > 1
        for task in tasks:
            output.copy(task, merger, follow=follow)
    if gone:
        say(f"sojourn: the output of {gone:,} of the elements is no longer kept.")


def _elements_with_output(jobs: tuple[JobInfo, ...], follow: bool) -> Iterator[tuple[int, str]]:
    """Yield the index and the id of each element that has started, and with `follow` of each that still may."""
    for job in jobs:
        if job.began_at or (follow and not job.state.is_final):
            for index in indices_of(job.indices) if job.indices else [job.index or 0]:
                yield index, element_id(job.array or job.job, index)


@click.command()
@label_option
@escape_option
@click.argument("job")
def attach(job: str, label: bool, escape: bytes) -> None:
    """Reconnect to a job, from any host. Its output continues where the last `run` or `attach` left off.

    \b
        sojourn attach solve
    """
    client = Client()
    target = find_target(client, job)
    if target.is_array:
        advice = f"Name one element, like {target.id.partition('_')[0]}_1, or use `sojourn logs --follow`."
        raise SojournError(f"{job} is an array. {advice}", ErrorKind.USAGE)
    _say_where_output_is(client, target)
    if not (tasks := _output_tasks(target)):
        raise click.exceptions.Exit(_await_in_queue(client, target))
    signals, whole_job = block_signals(), not target.is_task
    run_and_exit(Session(tasks, signals, fresh=False, whole_job=whole_job, label=label, escape=escape))


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
def wait(jobs: tuple[str, ...]) -> None:
    """Wait for jobs or arrays to end. Exit with the status of the first listed job that failed.

    \b
        sojourn wait solve && echo done
    """
    client = PacedClient()
    targets = [find_target(client, job) for job in jobs]
    outcomes = [_await_target(client, target) for target in targets]
    statuses = (one if isinstance(one, int) else exit_status_of(one) for one in outcomes)
    raise click.exceptions.Exit(next(filter(None, statuses), 0))


def _await_target(client: Client, target: Target) -> int | list[TaskInfo]:
    """Wait for the end, and return the exit status, or else the final records of the tasks that decide it."""
    if target.is_array or not target.tasks:
        return _await_in_queue(client, target)
    tasks = target.tasks
    try:
        return _await_end(client, tasks, whole_job=not target.is_task)
    except SojournError as error:
        if not (tasks[0].batch_identity and error.kind in (ErrorKind.USAGE, ErrorKind.REFUSED)):
            raise
        # The job can never start, or has no task any more. The other listed jobs are still waited for.
        return _await_in_queue(client, Target(tasks[0].job))


def _await_in_queue(client: Client, target: Target) -> int:
    """Have the balancer wait for an array, or for a job without tasks, and return the exit status."""
    warning = None
    while (outcome := client.call_retrying(batch.AwaitJob(target.id), say)).unended:
        if outcome.warning not in (None, warning):
            say(f"sojourn: {outcome.warning}")
        if (warning := outcome.warning) and _can_never_end(client, target):
            return OWN_FAILURE_CODE
    if outcome.exit_code and target.is_array:
        say(f"sojourn: not every element has succeeded. `sojourn show {target.id}` lists them by state.")
    return outcome.exit_code


def _can_never_end(client: Client, target: Target) -> bool:
    with suppress(SojournError):
        live = list_jobs(client, JobFilter((target.id,), states=LIVE_STATES)).jobs
        return bool(live) and all(job.wait_cause is WaitCause.NEVER_READY for job in live)
    return False


def _await_end(client: Client, tasks: tuple[TaskInfo, ...], *, whole_job: bool) -> list[TaskInfo]:
    """Wait until the tasks have ended, and return the final records of those whose exit status counts."""
    ended: dict[str, TaskInfo] = {}
    warnings = output.WarningPrinter()
    with suppress(SojournError):  # A task may have ended only just now. Its host replies once it has tried the copy.
        for task in tasks:
            if task.ended and task.host and not (task.copy_host or task.is_host_silent or task.inner):
                client.call(task_requests.WaitForTask(task.task), TASK_SECONDS)
    while waiting := [task for task in tasks if task.task not in ended or has_gone_back(ended[task.task], task)]:
        for task in waiting:
            ended[task.task] = task
            while not ended[task.task].ended:
                ended[task.task] = client.call_retrying(task_requests.WaitForTask(task.task), say)
                warnings.show(task.task, ended[task.task].warnings)
        if whole_job:  # Tasks may have joined the job meanwhile.
            tasks = client.call_retrying(commands.Find(tasks[0].job), say)
    return [task for task in ended.values() if not (whole_job and task.inner)]
