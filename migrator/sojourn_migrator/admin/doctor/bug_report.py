"""Writes the file of `sojourn doctor --report`, which has no secret, environment or command line in it.

Whatever is not named here is left out, so a field or a setting that is added later is safe by default.
"""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from sojourn import __version__
from sojourn.client.connection import Client
from sojourn.config import paths, schema
from sojourn.errors import SojournError, explain
from sojourn.membership.members import Members, Role
from sojourn.messages import commands
from sojourn.model.moves import MoveInfo
from sojourn.model.tasks import TaskInfo
from sojourn.text import printable
from sojourn_migrator.admin import programs
from sojourn_migrator.admin.doctor.finding import Finding
from sojourn_migrator.admin.doctor.redaction import OMITTED, Redactor
from sojourn_migrator.criu import installation

MAX_ROWS, MAX_LINE_CHARACTERS, MAX_SECTION_BYTES = 200, 2000, 64 * 1024
# Numbers and booleans are always shown. Text is shown only in these settings and fields.
_SETTINGS_SHOWN = {
    "store",
    "http",
    "zeromq",
    "mode",
    "tracker",
    "range",
    "closed",
    "timezone",
    "cgroup",
    "keeper_cgroup",
}
_FIELDS_SHOWN = {"host", "state", "balancer", "store", "standbys", "task", "source", "destination", "outcome", "mode"}
_TASK_FIELDS = ("task", "host", "state", "epoch", "memory_bytes", "moves", "restores", "exit_code", "destination")
_MOVE_FIELDS = ("task", "source", "destination", "outcome", "mode", "started_at", "freeze_seconds", "bytes_sent")
_HEADING = f"""\
Report of `sojourn doctor`. It names hosts and their addresses, but has no secret, environment or command line.
{OMITTED} stands for text that was left out, because Sojourn did not write it.
"""


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Create the report's file, and remove it if the report is not finished.

    An existing file is refused, because root may be writing in a folder where another user has put a file or a link.
    """
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                yield file
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise SojournError(f"The report cannot be written to {path}: {error.strerror}. Name another file.") from None


def compose(findings: Sequence[Finding]) -> bytes:
    """Return the report. A section that cannot be gathered says why, and does not keep the others from it."""
    redactor = Redactor(_host_names())
    sections: dict[str, Callable[[], list[str]]] = {
        "versions": _versions,
        "findings": lambda: [f"{one.state:<8}{one.check:<15}{redactor.message(one.message)}" for one in findings],
        "configuration": _configuration,
        "status": lambda: [_row(Client().call(commands.GetStatus()))],
        "hosts": lambda: [_row(host) for host in Client().call(commands.ListHosts()).hosts[:MAX_ROWS]],
        "tasks": lambda: _rows(Client().call(commands.ListTasks(ended=True)).tasks, _TASK_FIELDS, redactor),
        "moves": lambda: _rows(Client().call(commands.ListMoves()), _MOVE_FIELDS, redactor),
        "units": _units,
        **{f"log of the {role}": partial(_log, role, redactor) for role in Role},
    }
    report = _HEADING.encode()
    for title, gather in sections.items():
        try:
            lines = gather()
        except (SojournError, OSError) as error:
            lines = [f"Not available. {redactor.message(explain(error))}"]
        text = "".join(f"{printable(line)[:MAX_LINE_CHARACTERS]}\n" for line in lines or ["None."]).encode()
        if len(text) > MAX_SECTION_BYTES:
            text = b"Earlier lines are left out.\n" + text[-MAX_SECTION_BYTES:].partition(b"\n")[2]
        report += f"\n== {title} ==\n".encode() + text
    return report


def _host_names() -> set[str]:
    names = {platform.node().partition(".")[0]}
    with suppress(SojournError, OSError):
        names.update(Members(paths.MEMBERS_FILE, paths.ROSTER_FILE, writes_roster=False).hosts())
    return names


def _versions() -> list[str]:
    lines = [
        f"Written at {time.strftime('%Y-%m-%d %H:%M:%S %z')} by {'root' if os.geteuid() == 0 else 'a user'}",
        f"Sojourn {__version__}",
        f"Linux {platform.release()} {platform.version()} on {platform.machine()} with {os.cpu_count()} processors",
        f"Python {platform.python_version()}",
    ]
    with suppress(OSError):
        lines.append(platform.freedesktop_os_release()["PRETTY_NAME"])
    with suppress(SojournError, OSError):
        lines.append(f"CRIU {installation.chosen().version}")
    for program in ("systemctl", "nft"):
        with suppress(SojournError):
            lines.append(programs.run(program, "--version").partition("\n")[0])
    with suppress(OSError):
        lines.append(f"Security modules: {Path('/sys/kernel/security/lsm').read_text()}")
    required = (re.split(r"[^\w.-]", one)[0] for one in metadata.requires("sojourn") or () if ";" not in one)
    return [*lines, *(f"{name} {metadata.version(name)}" for name in required)]


def _configuration() -> list[str]:
    """Return the settings that are in force. They come from the parsed file, so no comment or unknown key is there."""
    settings = msgspec.to_builtins(schema.load(), enc_hook=lambda quantity: quantity + 0)
    hosts = {f"hosts.{glob}": table for glob, table in settings.pop("hosts").items()}
    return [f"{name} = {_json(_only(table, _SETTINGS_SHOWN))}" for name, table in (settings | hosts).items()]


def _only(value: Any, shown: set[str], key: str = "") -> Any:
    """Return plain data with all text omitted, except under the keys in `shown`."""
    if isinstance(value, dict):
        return {name: _only(inner, shown, name) for name, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_only(inner, shown, key) for inner in value]
    return OMITTED if isinstance(value, str) and value and key not in shown else value


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _row(record: object) -> str:
    return _json(_only(msgspec.to_builtins(record), _FIELDS_SHOWN))


def _rows(records: Sequence[TaskInfo | MoveInfo], fields: Sequence[str], redactor: Redactor) -> list[str]:
    lines = []
    for record in sorted(records, key=lambda record: record.started_at)[-MAX_ROWS:]:
        lines.append(_row({name: getattr(record, name) for name in fields}))
        lines += [f"    {one.code}: {redactor.message(one.message[:MAX_LINE_CHARACTERS])}" for one in record.reasons]
    return lines


def _units() -> list[str]:
    properties = "--property=Id,LoadState,ActiveState,SubState,Result,NRestarts,ExecMainStatus"
    output = programs.run("systemctl", "show", properties, *(f"sojourn-{role}.service" for role in Role))
    return [" ".join(unit.split()) for unit in output.split("\n\n")]


def _log(role: Role, redactor: Redactor) -> list[str]:
    # The JSON has null for a very long message, and a list of bytes for one that is not text.
    options = (
        "--quiet",
        "--output=json",
        "--output-fields=MESSAGE",
        f"--lines={MAX_ROWS}",
        f"--identifier=sojourn-{role}",
    )
    entries = msgspec.json.Decoder(dict[str, Any]).decode_lines(programs.run("journalctl", *options))
    if not entries:
        return ["The journal has none. Only root may read it, and only systemd's units log there."]
    messages = (entry.get("MESSAGE") for entry in entries)
    return [redactor.log_line(one[:MAX_LINE_CHARACTERS]) if isinstance(one, str) else OMITTED for one in messages]
