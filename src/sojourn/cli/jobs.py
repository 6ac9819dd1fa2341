"""`sojourn logs`, `attach` and `wait`."""

from contextlib import suppress

import click

from sojourn.cli import keyboard, output
from sojourn.cli.cp import say_what_is_left
from sojourn.cli.session import Detached, OutputFollower, Session, block_signals, exit_status_of, has_gone_back
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import SojournError
from sojourn.messages import commands, task_requests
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


def _output_tasks(reference: str) -> tuple[list[TaskInfo], bool]:
    """Return the tasks whose output the user wants, and whether the reference names a whole job.

    A whole job's inner tasks are left out, because their output is relayed by a command inside the job.
    """
    tasks = Client().call(commands.Find(reference))
    whole_job = reference != tasks[0].task
    return [task for task in tasks if not (whole_job and task.inner)] or list(tasks), whole_job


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

    \b
        sojourn logs --follow solve
    """
    tasks, whole_job = _output_tasks(job)
    if follow:
        OutputFollower(tasks, whole_job=whole_job, label=label).run()
        return
    merger = output.OutputMerger(label=label)
    merger.by_lines |= len(tasks) > 1
    for task in tasks:
        output.copy(task, merger, follow=False)


@click.command()
@label_option
@escape_option
@click.argument("job")
def attach(job: str, label: bool, escape: bytes) -> None:
    """Reconnect to a job, from any host. Its output continues where the last `run` or `attach` left off.

    \b
        sojourn attach solve
    """
    tasks, whole_job = _output_tasks(job)
    run_and_exit(Session(tasks, block_signals(), fresh=False, whole_job=whole_job, label=label, escape=escape))


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
def wait(jobs: tuple[str, ...]) -> None:
    """Wait for jobs to end. Exit with the status of the first listed job that failed.

    \b
        sojourn wait solve && echo done
    """
    client = Client()
    found = [(job, client.call(commands.Find(job))) for job in jobs]
    ended = [_await_end(client, tasks, whole_job=job != tasks[0].task) for job, tasks in found]
    raise click.exceptions.Exit(next(filter(None, map(exit_status_of, ended)), 0))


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
