"""A client for the few etcd requests that balancers make. Each runs in a thread, on whichever server answers."""

import asyncio
import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from sojourn.balancer.storage import etcd_errors
from sojourn.balancer.storage.secret_files import read_password
from sojourn.config import schema
from sojourn.errors import ErrorKind, SojournError
from sojourn.rpc import pending_calls

_NAME = "etcd"
_COMPACTED = "required revision has been compacted"  # etcd's own error text
_PAGE = 16  # the number of values that one request reads


def _base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class Leader(NamedTuple):
    """The value of the leader key: the leading balancer's host, and the lease that holds the key."""

    host: str
    lease: int


class EtcdClient:
    """Sends requests to etcd, one at a time. `put` and `delete` succeed only if their lease holds the leader key."""

    def __init__(self, settings: schema.EtcdSection, timeout_seconds: float) -> None:
        self._settings, self.prefix = settings, settings.key_prefix
        if settings.password_file:
            read_password(Path(settings.password_file))  # A bad file is reported at once, and not at the first login.
        self._leader = _base64(f"{self.prefix}leader")
        self._thread = ThreadPoolExecutor(1)
        files = settings.ca_file, settings.key_file, settings.cert_file
        self._clients = [
            Etcd3Client(host, port, scheme, *files, timeout=timeout_seconds, api_path="/v3/")
            for scheme, host, port in settings.servers
        ]
        for client in self._clients:
            client.session.trust_env = False  # Ignore the environment's proxy settings, which are meant for the web.

    async def grant(self, seconds: int) -> int:
        return int((await self._post("lease/grant", {"TTL": seconds}))["ID"])

    async def keep_alive(self, lease: int) -> int:
        """Renew the lease, and return its remaining seconds, or 0 if it has ended."""
        answer = await self._post("lease/keepalive", {"ID": lease})
        return max(0, int(answer.get("result", {}).get("TTL", 0)))

    async def revoke(self, lease: int) -> None:
        with suppress(SojournError):  # The lease will expire by itself.
            await self._post("lease/revoke", {"ID": lease})

    async def leader(self) -> Leader | None:
        if not (found := (await self._post("kv/range", {"key": self._leader})).get("kvs")):
            return None
        host = base64.b64decode(found[0].get("value", "")).decode(errors="replace")
        return Leader(host, int(found[0].get("lease", 0)))

    async def create_leader(self, host: str, lease: int) -> None:
        vacant = {"key": self._leader, "target": "CREATE", "result": "EQUAL", "create_revision": 0}
        put = {"request_put": {"key": self._leader, "value": _base64(host), "lease": lease}}
        await self._post("kv/txn", {"compare": [vacant], "success": [put]})

    async def read(self, start: str, end: str) -> dict[str, bytes]:
        found, key = dict[str, bytes](), (self.prefix + start).encode()
        while True:
            page = await self._post("kv/range", {"key": _base64(key), "range_end": self._key(end), "limit": _PAGE})
            for one in page.get("kvs", []):
                key = base64.b64decode(one["key"])
                found[key.decode(errors="replace").removeprefix(self.prefix)] = base64.b64decode(one.get("value", ""))
            if not page.get("more"):
                return found
            key += b"\0"

    async def put(self, lease: int, key: str, value: bytes) -> bool:
        return await self._as_leader(lease, {"request_put": {"key": self._key(key), "value": _base64(value)}})

    async def delete(self, lease: int, start: str, end: str) -> bool:
        keys = {"key": self._key(start), "range_end": self._key(end)}
        return await self._as_leader(lease, {"request_delete_range": keys})

    async def check_rights(self) -> None:
        """Raise an error unless the whole prefix can be read and written. etcd checks a branch that is never taken."""
        keys = {"key": self._key(""), "range_end": _base64(f"{self.prefix[:-1]}0")}  # `0` is the character after `/`.
        never = {"key": self._leader, "target": "VERSION", "result": "LESS", "version": 0}
        branch = [{"request_range": keys}, {"request_delete_range": keys}]
        await self._post("kv/txn", {"compare": [never], "success": branch})

    async def revision(self) -> int:
        return int((await self._post("kv/range", {"key": self._leader}))["header"]["revision"])

    async def has_revision(self, revision: int) -> bool:
        return bool(await self._post("kv/range", {"key": self._leader, "revision": revision}))

    def _key(self, name: str) -> str:
        return _base64(self.prefix + name)

    async def _as_leader(self, lease: int, operation: dict[str, Any]) -> bool:
        leads = {"key": self._leader, "target": "LEASE", "result": "EQUAL", "lease": lease}
        return bool((await self._post("kv/txn", {"compare": [leads], "success": [operation]})).get("succeeded"))

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        """Send the request to each server in turn until one answers. Every request is safe to repeat."""
        began, failures = time.monotonic(), []
        with pending_calls.waiting_for(_NAME, path):
            for client in self._clients:
                try:
                    post = partial(self._post_as_user, client, path, body)
                    answer = await asyncio.get_running_loop().run_in_executor(self._thread, post)
                except (Etcd3Exception, requests.RequestException, OSError) as error:
                    self._clients = [*(other for other in self._clients if other is not client), client]
                    failures.append(etcd_errors.describe(client.base_url, error, self._settings))
                else:
                    pending_calls.end_silence(_NAME)
                    return answer
        pending_calls.record_timeout(_NAME, path, time.monotonic() - began)
        raise SojournError(" ".join(sorted(failures)), ErrorKind.UNANSWERED)

    def _post_as_user(self, client: Etcd3Client, path: str, body: dict[str, Any]) -> Any:
        """Send the request, and log in if etcd asks for that, so that roles can be enabled under a running balancer."""
        try:
            return _post_to(client, path, body)
        except Etcd3Exception as error:
            if not (self._settings.password_file and etcd_errors.needs_token(error)):
                raise
        client.session.headers.pop("Authorization", None)
        # The file is read again, because the password may have been changed.
        login = {"name": self._settings.user, "password": read_password(Path(self._settings.password_file))}
        client.session.headers["Authorization"] = _post_to(client, "auth/authenticate", login)["token"]
        return _post_to(client, path, body)


def _post_to(client: Etcd3Client, path: str, body: dict[str, Any]) -> Any:
    """Return the server's answer, which is empty if the request is for a revision that has been compacted."""
    try:
        answer = client.post(client.get_url(path), json=body)
    except Etcd3Exception as error:
        if _COMPACTED in str(error.detail_text):
            return {}
        raise
    if "error" in answer:  # The errors of a streaming call, such as lease/keepalive, can come with HTTP status 200.
        raise Etcd3Exception(json.dumps(answer["error"]))
    return answer
