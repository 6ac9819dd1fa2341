"""Takes systemd's place on the bus for a real logind, and only prints the targets that it is told to start.

A line on its input ends that job, as waking from sleep would. The units of a login have started at once.
"""

import asyncio
import sys
from functools import partial
from itertools import count

from dbus_fast import BusType, Message, MessageType, Variant
from dbus_fast.aio import MessageBus

NAME, PATH = "org.freedesktop.systemd1", "/org/freedesktop/systemd1"
JOB = f"{PATH}/job/1"
job_numbers = count(2)


def finish(bus, job, unit):
    return bus.send(Message.new_signal(PATH, f"{NAME}.Manager", "JobRemoved", "uoss", [1, job, unit, "done"]))


def answer(bus, message):
    if message.message_type is not MessageType.METHOD_CALL:
        return None
    if message.member == "StartUnit" and message.body[0].endswith(".target"):
        print(message.body[0], flush=True)
        return Message.new_method_return(message, "o", [JOB])
    if message.member in ("StartUnit", "StartTransientUnit", "StopUnit"):
        job = f"{PATH}/job/{next(job_numbers)}"
        asyncio.get_running_loop().call_soon(finish, bus, job, message.body[0])
        return Message.new_method_return(message, "o", [job])
    if message.member == "Get":  # GNOME never suspends a virtual machine.
        value = "" if message.body[1] == "Virtualization" else "loaded"
        return Message.new_method_return(message, "v", [Variant("s", value)])
    return Message.new_method_return(message)


async def main():
    bus = await MessageBus(bus_type=BusType.SYSTEM).connect()
    bus.add_message_handler(partial(answer, bus))
    await bus.request_name(NAME)
    print("ready", flush=True)
    while unit := (await asyncio.to_thread(sys.stdin.readline)).strip():
        await finish(bus, JOB, unit)


asyncio.run(main())
