"""The fork server of the servers of home files. Each server gets its listening socket as its standard input."""

import os
import socket
import time
from functools import partial

from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.homes import Home
from sojourn.model.undo import UndoFolder
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.home import control
from sojourn_migrator.home.server.sessions import TaskServer
from sojourn_migrator.linux import fork_server, privileges, syscalls
from sojourn_migrator.messages.file_view import PathKind
from sojourn_migrator.undo.job_log import JobLog

_CONFIGURE_SECONDS, _RETRY_SECONDS = 10.0, 0.3


def _serve(listener: socket.socket) -> None:
    listener.settimeout(_CONFIGURE_SECONDS)
    call = control.ControlCall(listener, (control.ConfigureServer,))
    if isinstance(request := call.request, control.ConfigureServer):
        os.setsid()
        Cgroup(request.cgroup).enter()
        privileges.join_new_keyring()
        # The migrator's log must not stay open in a process that outlives the migrator.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        syscalls.become_user(request.user)
        call.reply()
        TaskServer(listener, request.view, partial(_open_log, request)).run()


def _open_log(request: control.ConfigureServer) -> JobLog | None:
    if request.undo is None:
        return None
    work_folder, user_folder = (view := request.view).home.in_use
    log = JobLog(request.undo, user_folder, partial(_register, request.task, view.home))
    if view.kind(work_folder) is (PathKind.SHARED if view.is_away else PathKind.HOME):
        log.open_early(work_folder)
    return log


def _register(task: str, home: Home, folder: UndoFolder | None, problem: str | None) -> UndoFolder | None:
    """Wait for as long as the balancer is silent. A change that it knew nothing of could never be undone."""
    with Client() as client:
        while True:
            try:
                return client.call(commands.RegisterUndoFolder(task, home, folder, problem))
            except SojournError as error:
                if error.kind is ErrorKind.USAGE:  # The job is gone.
                    return None
            time.sleep(_RETRY_SECONDS)


if __name__ == "__main__" and fork_server.fork_for_each_request():
    _serve(socket.socket(fileno=0))
