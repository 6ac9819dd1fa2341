"""Opens a graphical session in logind, as a display manager would, and keeps it open until its input ends.

Arguments: the user, and the desktop's name. Prints the session's object path.
"""

import asyncio
import os
import pwd
import sys

from dbus_fast import BusType, Message
from dbus_fast.aio import MessageBus

MANAGER = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"


async def main(user, desktop):
    bus = await MessageBus(bus_type=BusType.SYSTEM, negotiate_unix_fd=True).connect()
    body = [
        pwd.getpwnam(user).pw_uid,
        os.getpid(),
        "login",
        "wayland",
        "user",
        desktop,
        "",
        0,
        "",
        "",
        False,
        "",
        "",
        [],
    ]
    reply = await bus.call(Message(*MANAGER, "CreateSession", signature="uusssssussbssa(sv)", body=body))
    assert not reply.error_name, reply.body
    print(reply.body[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


asyncio.run(main(*sys.argv[1:]))
