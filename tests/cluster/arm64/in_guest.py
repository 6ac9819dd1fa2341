"""Runs in the arm64 guest. Tries to move vectors.c with each kind of state, and prints each outcome as JSON."""

import asyncio
import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from subprocess import PIPE
from unittest import mock

from sojourn.config.schema import MovesSection
from sojourn.errors import SojournError
from sojourn.system.procfs import read
from sojourn_migrator.admin import criu_debian, criu_selftest
from sojourn_migrator.admin.criu_test_moves import MovingProgram, private_environment
from sojourn_migrator.dump import dumper
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.linux import process_info, stopped_threads, vdso_proxy
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.refusal import Refusal

CRIU = criu_debian.installation_in(Path("/var/lib/sojourn/criu/arm64"))
DEFAULT_LENGTH = Path("/proc/sys/abi/sve_default_vector_length")


def report(name, outcome):
    print("outcome", json.dumps([name, outcome]), flush=True)


def output_after_bare_criu(letter):
    """Return what the program prints if CRIU dumps it without Sojourn, and leaves it running."""
    with subprocess.Popen("/vectors", 0, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True) as program:
        program.stdin.write(letter)
        assert program.stdout.read(1) + program.stdout.read(1) == b".."
        options = ["--tree", str(program.pid), "--images-dir", tempfile.mkdtemp(), "--leave-running"]
        subprocess.run([*CRIU.command, "dump", *options], check=True)
        return program.communicate(b"n")[0].decode()


def places_in_vdso(program):
    """Stop a program for a moment, and return whether it is in the vDSO, and whether a handler interrupted it there."""
    time.sleep(0.01)
    program.send_signal(signal.SIGSTOP)
    os.waitpid(pid := program.pid, os.WUNTRACED)
    at, vdso = stopped_threads.position(pid, pid), vdso_proxy.vdso_of(pid)
    interrupted = stopped_threads.interrupted_addresses(pid, at.stack_pointer, process_info.status_fields(pid))
    program.send_signal(signal.SIGCONT)
    return at.address in vdso, any(address in vdso for address in interrupted)


def find_thread_in_vdso():
    with subprocess.Popen(["/vdso_handler", "/begin", "/never", "/never"], stdout=PIPE) as program:
        program.stdout.readline()
        report("reading the clock", [places_in_vdso(program) for _ in range(50)])
        Path("/begin").touch()
        program.stdout.readline()
        report("in the handler", places_in_vdso(program))
        program.kill()


async def outcome_of_move(program):
    try:
        await program.move(MovesSection())
    except Refusal as refusal:
        await program.pod.resume()
        return refusal.reasons[0].message
    except SojournError as error:
        return str(error)
    return "moved"


def running_crius():
    return {path for path in Path("/proc").glob("[0-9]*") if "\0swrk\0" in read(f"{path}/cmdline")}


def preparing_with_usual_length():
    """Have a dump wait until the destination has executed its CRIU, and then bring the usual length back."""
    earlier, prepare = running_crius(), Dumper.prepare

    async def prepare_later(self):
        while running_crius() <= earlier:
            await asyncio.sleep(0.01)
        DEFAULT_LENGTH.write_text("64")
        await prepare(self)

    return mock.patch.object(Dumper, "prepare", prepare_later)


async def move_each_kind(environment):
    async with AsyncExitStack() as pods:
        program = MovingProgram(environment, pods)
        await program.start(Path("/vectors"))
        for letter in "uzpsalh":
            await program.step(letter.encode())
            outcome = await outcome_of_move(program)
            await program.step(b"n")  # This raises an error if the program has lost its state.
            report(letter, outcome)
        # A program gets the default length at its exec. Only the destination's CRIU starts while that is 32.
        DEFAULT_LENGTH.write_text("32")
        with preparing_with_usual_length():
            report("other length", await outcome_of_move(program))


dumper._MAX_TRIES = 2  # The program spins between the tries, which takes an emulator long.
report("flags", sorted(host_checks.instruction_sets()))
find_thread_in_vdso()
report("self-test", criu_selftest.run(CRIU))
with private_environment(CRIU) as environment:
    report("bare CRIU", output_after_bare_criu(b"z"))
    asyncio.run(move_each_kind(environment))
