"""Reads the store's secret and the password for etcd, each from a file that other users cannot open."""

import hashlib
import os
from pathlib import Path

from sojourn.errors import ErrorKind, SojournError, explain

_LEAST_SECRET_BYTES, _MOST_BYTES = 32, 4096


def read_secret(path: Path) -> bytes:
    advice = "Make it once, with `openssl rand -hex 32`, and give every balancer a copy that only it can read."
    if len(secret := _read(path, "The store's secret", advice).strip()) < _LEAST_SECRET_BYTES:
        problem = f"The store's secret in {path} has fewer than {_LEAST_SECRET_BYTES} bytes."
        raise SojournError(f"{problem} {advice}", ErrorKind.USAGE)
    return hashlib.sha256(secret).digest()


def read_password(path: Path) -> str:
    advice = "Put it on one line of a file that only the balancer's user can read."
    try:
        (password,) = _read(path, "The password for etcd", advice).rstrip(b"\r\n").splitlines()
        return password.decode("utf-8-sig")
    except ValueError:
        problem = f"The password for etcd in {path} is not one line of UTF-8."
        raise SojournError(f"{problem} {advice}", ErrorKind.USAGE) from None


def _read(path: Path, subject: str, advice: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content, mode = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise SojournError(f"{subject} cannot be read: {explain(error)}. {advice}", ErrorKind.USAGE) from None
    if mode & 0o007:
        raise SojournError(f"{subject} in {path} is open to every user. {advice}", ErrorKind.USAGE)
    return content
