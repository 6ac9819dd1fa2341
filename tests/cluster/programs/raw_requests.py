"""Sends requests straight to this host's migrator, without the checks that Sojourn's commands make first.

raw_requests.py FUNCTION [ARGUMENT...]
"""

import os
import socket
import sys

from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.record import User
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import Launch, TerminalSize
from sojourn.rpc import envelope


def read_output(job):
    Client().call(task_requests.ReadOutput(f"{job}.0"))


def every_request_about(job):
    """Print a line for each request: its answer, or its error without the first word, which is an id."""
    task, kill = f"{job}.0", SignalRequest(1, SignalAction.SIGNAL, 9)
    polled = (
        commands.CheckpointJob(commands.OperationToken(1), job, True),
        commands.RestoreJob(commands.OperationToken(2), job),
    )
    for request in (
        task_requests.ReadOutput(task),
        task_requests.WriteInput(task, 0, b"x"),
        task_requests.Attach(task),
        task_requests.KeepAttached(task),
        task_requests.Resize(task, TerminalSize()),
        task_requests.WaitForTask(task),
        task_requests.CopyIn(task, b"/tmp/x", 0o100644, 0),
        task_requests.RunInRshSlot(task, (b"true",)),
        commands.SignalJob(job, kill),
        commands.SignalJob(job, kill, (task,)),
        task_requests.Migrate(task, "h1"),
        task_requests.Migrate(task),
        commands.Forward(task, 80, 0),
        commands.Vacate(job),
        commands.Explain(job),
        commands.Find(job),
        *polled,
    ):
        try:
            while (answer := Client().call(request)) is None and request in polled:
                pass
            print(request, answer)
        except SojournError as error:
            print(error.kind, str(error).partition(" ")[2])
    Client().call(commands.BeginStaged((task,), withdraw=True))


def submit_with_false_claims(job):
    """Claim to be root and a task of `job`, with a higher priority and higher limits. Print the new task's job."""
    script = b"id; nice; ulimit -Hn; grep NoNewPrivs /proc/self/status"
    launch = Launch((b"sh", b"-c", script), (), os.getcwdb(), nice=-20, limits=((7, 900, 900),))
    request = commands.Submit(launch, parent=f"{job}.0")
    with socket.socket(socket.AF_UNIX) as migrator:
        migrator.connect(commands.LOCAL_SOCKET)
        migrator.sendall(envelope.frame(envelope.request(0, request, User(0, 0, (0, 6), "root"))))
        reply = migrator.makefile("rb")
        data = reply.read(envelope.LENGTH.unpack(reply.read(envelope.LENGTH.size))[0])
    print(envelope.result(request, envelope.decode(data, envelope.ResponseEnvelope))[0].job)


def submit_from_linked_folder():
    """The working folder is really /tmp/a/srv/made, but would be /srv/made if its path were only normalised."""
    os.makedirs("/tmp/a/b/c")
    os.makedirs("/tmp/a/srv/made")
    os.symlink("/tmp/a/b/c", "/tmp/l")
    Client().call(commands.Submit(Launch((b"/bin/true",), (), b"/tmp/l/../../srv/made")))


def copy_in_to_paths_outside_the_pod():
    call = Client().call
    (task,) = call(commands.Submit(Launch((b"true",), (), os.getcwdb(), copies_in=True), on="h3", staged=True))
    call(task_requests.CopyIn(task.task, b"/tmp/folder", 0o120777, 0, data=b"/srv/vault"))
    call(task_requests.CopyIn(task.task, b"/tmp/file", 0o120777, 0, data=b"/srv/vault/secret"))
    for path in (
        b"/srv/vault/secret",
        b"/tmp" + b"/.." * 9 + b"/srv/vault/secret",
        b"/tmp/folder/secret",
        b"/tmp/file",
        b"/tmp//srv/vault/secret",
        b"/run/sojourn/pod/shepherd",
    ):
        try:
            print(call(task_requests.CopyIn(task.task, path, 0o100666, 0, size=2, offset=1, data=b"x")))
        except SojournError:
            print("refused")
    call(commands.BeginStaged((task.task,), withdraw=True))


globals()[sys.argv[1]](*sys.argv[2:])
