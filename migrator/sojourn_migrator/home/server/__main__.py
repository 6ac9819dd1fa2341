"""The fork server of the servers of home files. Each server gets its listening socket as its standard input."""

import os
import socket

from sojourn.system.cgroups import Cgroup
from sojourn_migrator.home import control
from sojourn_migrator.home.server.sessions import TaskServer
from sojourn_migrator.linux import fork_server, privileges, syscalls

_CONFIGURE_SECONDS = 10.0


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
        TaskServer(listener, request.view).run()


if __name__ == "__main__" and fork_server.fork_for_each_request():
    _serve(socket.socket(fileno=0))
