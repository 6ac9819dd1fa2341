"""Runs a command or daemon, and turns each error into a plain sentence and an exit code."""

import atexit
import gc
import os
import signal
import sys
from typing import NoReturn

import click

from sojourn.errors import OWN_FAILURE, SojournError, explain
from sojourn.text import printable


def say(message: str) -> None:
    """On standard error, which leaves standard output to results."""
    click.echo(printable(message), err=True)


def _fill_closed_streams() -> None:
    """Or the next socket would take a closed stream's number, and be read as input or written to as output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        setattr(sys, ("stdin", "stdout", "stderr")[fd], os.fdopen(fd, "w" if fd else "r", closefd=False))
    os.close(fd)


def run_command(command: click.Command, *, speaks_for_job: bool = False) -> NoReturn:
    """With `speaks_for_job`, the low exit codes belong to the job, and any failure of Sojourn's is 125."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    atexit.register(gc.freeze)  # or collecting the loaded modules would take a sixth of a short command's time
    gc.freeze()
    _fill_closed_streams()
    name = os.path.basename(sys.argv[0])
    try:
        with command.make_context(name, sys.argv[1:]) as context:
            command.invoke(context)
        sys.stdout.flush()
        code = 0
    except click.exceptions.Exit as leaving:
        code = leaving.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        problem = error.format_message()
        stop = "" if problem.endswith((".", "?", "?)")) else "."
        say(f"{name}: {problem}{stop} See `{path} --help`.")
        code = OWN_FAILURE if speaks_for_job else 2
    except SojournError as error:
        say(f"{name}: {error}")
        code = error.job_exit_code if speaks_for_job else error.exit_code
    except BrokenPipeError:  # as in `sojourn logs JOB | head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
        code = 128 + signal.SIGPIPE
    except OSError as error:
        say(f"{name}: {explain(error)}.")
        code = OWN_FAILURE if speaks_for_job else 1
    sys.exit(code)
