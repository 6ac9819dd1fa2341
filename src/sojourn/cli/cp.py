"""`sojourn cp`, which fetches files from a task's own folders. It writes them with the caller's own rights."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

import click

from sojourn.cli.targets import find_one_job
from sojourn.client.connection import Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages.task_requests import ListOwnPath, OwnEntry, ReadOwnFile
from sojourn.system.umask import current_umask
from sojourn.text import MIB, quoted

_RETRY_SECONDS = 60.0


@click.command()
@click.argument("source", metavar="JOB:PATH")
@click.argument("destination", metavar="DEST", type=click.Path(readable=False))
def cp(source: str, destination: str) -> None:
    """Fetch a file or folder from a task's own folders.

    The task may be running or may have ended. PATH is in its /tmp, /var/tmp, /dev/shm or a folder of files.scratch. If
    DEST is a folder, the copy is put into it.

    \b
        sojourn cp solve:/tmp/result.dat .
        sojourn cp k3f9.2:/scratch/run7 ~/run7
    """
    reference, separator, rest = source.partition(":/")
    if not (reference and separator):
        problem = f"{quoted(source)} is not a job and a whole path, like solve:/tmp/result.dat."
        raise SojournError(problem, ErrorKind.USAGE)
    path, target = os.path.normpath(b"/" + os.fsencode(rest).lstrip(b"/")), os.fsencode(destination)
    client = Client()
    task, *others = find_one_job(client, reference)
    if others:
        raise SojournError(f"{task.job} has {len(others) + 1} tasks. Name one, like {task.task}.", ErrorKind.USAGE)
    fetcher = _Fetcher(client, task.task)
    is_into = os.path.isdir(target)
    fetcher.fetch(path, os.path.join(target, os.path.basename(path)) if is_into else target, is_named=not is_into)
    if fetcher.failures:
        raise SojournError(f"The copy is incomplete: {fetcher.failures} of its files could not be fetched.")


class _Fetcher:
    """Copies one tree. Like `cp -r`, it reports a file that it cannot copy, and goes on with the rest."""

    def __init__(self, client: Client, task: str) -> None:
        self._client, self._task, self.failures = client, task, 0

    def fetch(self, path: bytes, target: bytes, *, is_named: bool) -> None:
        entry = self._client.call_retrying(ListOwnPath(self._task, path), say, _RETRY_SECONDS).entry
        if stat.S_ISREG(entry.mode):
            self._file(path, target, entry, follow=is_named)
            return
        pending, folders = [(path, target, entry)], []
        while pending:
            path, target, entry = pending.pop()
            try:
                if stat.S_ISDIR(entry.mode):
                    folders += [(target, entry)] if _make_folder(target) else []
                    pending += [(path + b"/" + one.name, target + b"/" + one.name, one) for one in self._entries(path)]
                elif stat.S_ISREG(entry.mode):
                    self._file(path, target, entry, follow=False)
                elif stat.S_ISLNK(entry.mode):
                    _remove(target)
                    os.symlink(entry.target, target)
                else:
                    say(f"sojourn: left out {quoted(os.fsdecode(path))}, which is no file, folder or link.")
            except (OSError, SojournError) as error:
                if isinstance(error, SojournError) and error.kind is not ErrorKind.FAILED:
                    raise
                self.failures += 1
                say(f"sojourn: {explain(error)}.")
        for folder, described in reversed(folders):
            _set_metadata(folder, described)

    def _entries(self, path: bytes) -> Iterator[OwnEntry]:
        after: bytes | None = b""
        while after is not None:
            listing = self._client.call_retrying(ListOwnPath(self._task, path, after), say, _RETRY_SECONDS)
            if any(one.name in (b"", b".", b"..") or b"/" in one.name for one in listing.entries):
                raise SojournError(f"The listing of {quoted(os.fsdecode(path))} has a name that no file can have.")
            yield from listing.entries
            after = listing.next_after

    def _file(self, path: bytes, target: bytes, entry: OwnEntry, *, follow: bool) -> None:
        """Copy a file with its holes. Only the DEST that the user named may be a link, a pipe or a device."""
        part = self._client.call_retrying(ReadOwnFile(self._task, path), say, _RETRY_SECONDS)
        if not follow:
            _remove(target)
        is_new = not os.path.lexists(target)
        with open(target, "wb" if follow else "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            is_regular, offset = stat.S_ISREG(os.fstat(file.fileno()).st_mode), 0
            while True:
                if is_regular:
                    file.seek(part.offset)
                for start in () if is_regular else range(offset, part.offset, MIB):
                    file.write(bytes(min(MIB, part.offset - start)))
                file.write(part.data)
                offset = part.offset + len(part.data)
                if part.is_last:
                    break
                part = self._client.call_retrying(ReadOwnFile(self._task, path, offset), say, _RETRY_SECONDS)
            if is_regular:
                file.truncate(offset)
            file.flush()
            if is_new:
                _set_metadata(file.fileno(), entry)


def _make_folder(path: bytes) -> bool:
    """Create a folder, or return False if it exists. A link is an error, since an earlier copy may have made it."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise
        return False
    return True


def _remove(path: bytes) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _set_metadata(file: int | bytes, entry: OwnEntry) -> None:
    """Set the modification time, and the permissions as far as the umask allows them. No set-id bit is copied."""
    umask = current_umask()
    os.chmod(file, entry.mode & 0o777 & ~umask)
    os.utime(file, ns=(entry.modified_ns, entry.modified_ns))
