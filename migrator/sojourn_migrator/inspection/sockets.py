"""Which of a task's sockets stand in the way of a move, and how some are got out of it."""

import fcntl
import os
import re
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, ip_address

from sojourn.messages.commands import LOCAL_SOCKET
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec, within
from sojourn.system.libc import GENERIC, NATIVE
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import interface_names
from sojourn_migrator.refusal import ONCE_CLOSED, TRANSIENT, shown

# Clients keep these open, and connect again when they find one closed.
RECONNECTING = (b"/var/lib/sss/pipes/nss", LOCAL_SOCKET.encode())
# These answer one question on each connection.
_BRIEF = (b"/run/systemd/userdb", b"/run/systemd/resolve", b"/run/nslcd", b"/var/run/nslcd", b"/var/run/nscd")
SIOCUNIXFILE = 0x89E0
_HANG_UP_SECONDS = 0.5
_CONNECT = str(NATIVE.get("connect", GENERIC["connect"]))
_HALF_OPEN, _TIME_WAIT = "03", " 06 00000000:00000000 "


@dataclass(frozen=True)
class OpenSocket:
    """One socket, and the process that it was first seen in."""

    holder: str
    family: int
    name: bytes = b""  # of a Unix socket: its own, or else its peer's
    hung_up: bool = False
    udp_port: int = 0  # of one that can take datagrams from anywhere
    peer: bytes = b""  # the name of a Unix socket's peer
    path: bytes = b""  # where the file of a Unix socket is now, as /proc shows it
    bound: bool = False  # a restore binds it to its name, which it does not do for a connection


@contextmanager
def _borrowed(pid: int, fd: int) -> Iterator[socket.socket]:
    with syscalls.borrowed(pid, fd) as ours:
        handle = socket.socket(fileno=ours)
        try:
            yield handle
        finally:
            handle.detach()


def _name(handle: socket.socket) -> bytes:
    with suppress(OSError):
        return os.fsencode(handle.getsockname() or handle.getpeername())
    return b""


def _hangs_up(handle: socket.socket, within_seconds: float) -> bool:
    return bool(syscalls.poll(handle.fileno(), select.POLLHUP, max(within_seconds, 0)))


def _open_udp_port(handle: socket.socket) -> int:
    if handle.type != socket.SOCK_DGRAM or handle.family not in (socket.AF_INET, socket.AF_INET6):
        return 0
    with suppress(OSError):
        handle.getpeername()
        return 0
    return int(handle.getsockname()[1])


def describe(pid: int, fd: int, holder: str) -> OpenSocket:
    with _borrowed(pid, fd) as handle:
        if handle.family != socket.AF_UNIX:
            return OpenSocket(holder, handle.family, udp_port=_open_udp_port(handle))
        own, peer, bound = handle.getsockname(), b"", True
        with suppress(OSError):
            peer, bound = os.fsencode(handle.getpeername()), handle.type == socket.SOCK_DGRAM
        hung_up = not own and _hangs_up(handle, 0)
        return OpenSocket(holder, handle.family, _name(handle), hung_up, peer=peer, path=_path(handle), bound=bound)


def _path(handle: socket.socket) -> bytes:
    try:
        file = fcntl.ioctl(handle, SIOCUNIXFILE)  # an O_PATH descriptor
    except FileNotFoundError:
        return b""
    try:
        return os.readlink(b"/proc/self/fd/%d" % file)
    finally:
        os.close(file)


def has_descriptors_waiting(pid: int, fd: int) -> bool:
    """Says whether a Unix socket has been sent descriptors that nobody has taken yet."""
    return bool(re.search(r"^scm_fds: [1-9]", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE))


def hang_up(pids: list[int]) -> None:
    """Ends the connections of stopped processes that will be made again, on whichever host they go on."""
    table = os.fsencode(read(f"/proc/{pids[0]}/net/unix")) if pids else b""
    if not any(name in table for name in RECONNECTING):
        return
    deadline = time.monotonic() + _HANG_UP_SECONDS
    for pid in pids:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            if os.readlink(f"/proc/{pid}/fd/{fd}").startswith("socket:"):
                with _borrowed(pid, int(fd)) as handle:
                    if handle.family == socket.AF_UNIX and not handle.getsockname() and _name(handle) in RECONNECTING:
                        handle.shutdown(socket.SHUT_WR)  # an answer that is on its way still arrives
                        _hangs_up(handle, deadline - time.monotonic())


def has_just_connected(pids: list[int]) -> bool:
    """Of stopped processes. A connect() that has succeeded and not returned would be made again, and fail."""
    for pid in pids if pids and re.search(r"^TCP6?: inuse [1-9]", _counts(pids[0]), re.MULTILINE) else ():
        for thread in os.listdir(f"/proc/{pid}/task"):
            if (call := read(f"/proc/{pid}/task/{thread}/syscall").split())[:1] == [_CONNECT]:
                with suppress(OSError), _borrowed(pid, int(call[1], 16)) as handle:
                    if handle.family != socket.AF_UNIX and handle.type == socket.SOCK_STREAM and handle.getpeername():
                        return True
    return False


def _counts(host_pid: int) -> str:
    return read(f"/proc/{host_pid}/net/sockstat") + read(f"/proc/{host_pid}/net/sockstat6")


def unix_obstacle(held: OpenSocket, *, travels: bool) -> Reason | None:
    """`travels` says whether its name, if that is no service's, is the task's own."""
    name = shown(held.name.replace(b"\0", b"@"))
    if held.hung_up:
        return None
    if held.name in RECONNECTING or within(held.name, _BRIEF):
        return Reason(TRANSIENT, f"{held.holder} is in the middle of a question to {name}. Try again soon.")
    if travels:
        return None
    what = f"the socket {name}, which belongs to this host" if name else "a socket whose other end stays here"
    return Reason(ReasonCode.HOST_SOCKET, f"{held.holder} uses {what}. The task can move once that is closed.")


def obstacles(host_pid: int, sockets: dict[str, OpenSocket], spec: TaskSpec) -> Iterator[Reason]:
    """Of a task in a pod. `sockets` is by inode."""
    counts = _counts(host_pid)
    for protocol in ("tcp", "udp"):
        # Reading a table walks the whole machine's, which takes milliseconds even when the pod has no socket.
        if re.search(rf"^{protocol.upper()}6?: inuse [1-9]", counts, re.MULTILINE):
            for row in _rows(host_pid, protocol):
                yield from _internet(protocol, row, sockets, IPv4Interface(spec.address).network)
    own_names = {held.name for held in sockets.values() if held.path}
    for held in sockets.values():
        if held.path and (reason := _file_obstacle(held)):
            yield reason
        if held.peer[:1] not in (b"", b"\0") and held.peer not in own_names:
            travels = within(held.peer, PRIVATE_FOLDERS)
            if reason := unix_obstacle(replace(held, name=held.peer), travels=travels):
                yield reason


def _file_obstacle(held: OpenSocket) -> Reason | None:
    """CRIU binds a socket by the name that it was given, and a relative name in the folder where its file is."""
    path, is_absolute = held.path.removesuffix(syscalls.DELETED), held.name.startswith(b"/")
    if not held.bound and path != held.path:  # only the name is left, as of every connection that has been restored
        path = os.path.normpath(os.path.join(PRIVATE_FOLDERS[0], held.name))
    if not within(path, PRIVATE_FOLDERS):
        return unix_obstacle(replace(held, name=path), travels=False)
    if is_absolute:
        is_in_place = not held.bound or path != held.path or path == os.path.normpath(held.name)
    else:
        is_in_place = path.endswith(b"/" + held.name.removeprefix(b"./"))
    if b".." in held.name.split(b"/") or (is_absolute and not within(held.name, PRIVATE_FOLDERS)):
        problem = f"has a socket named {shown(held.name)}, which could lead out of the task's own folders."
    elif is_in_place:
        return None
    else:
        problem = f"has a socket that was bound as {shown(held.name)} and is now at {shown(path)}."
    return Reason(ReasonCode.HOST_SOCKET, f"{held.holder} {problem} {ONCE_CLOSED}")


def has_inner_connections(host_pid: int, address: str) -> bool:
    if sum(map(int, re.findall(r"^TCP6?: inuse (\d+)", _counts(host_pid), re.MULTILINE))) < 2:  # one has two ends
        return False
    peers = (_address(row[2].partition(":")[0]) for row in _rows(host_pid, "tcp") if row[9] != "0")
    return any(peer.is_loopback or peer == IPv4Interface(address).ip for peer in peers)


def unsettled(host_pid: int) -> set[tuple[str, str]]:
    """The two ends of each connection that is half made, or closed with something still to send."""
    return {(row[1], row[2]) for row in _rows(host_pid, "tcp") if row[3] == _HALF_OPEN or _lingers(row)}


def _lingers(row: list[str]) -> bool:
    return row[9] == "0" and int(row[4].partition(":")[0], 16) > 0


def _rows(host_pid: int, protocol: str) -> Iterator[list[str]]:
    for table in (protocol, f"{protocol}6"):
        lines = read(f"/proc/{host_pid}/net/{table}").splitlines()[1:]
        yield from (line.split() for line in lines if _TIME_WAIT not in line)  # a server can have thousands of those


def _internet(protocol: str, row: list[str], sockets: dict[str, OpenSocket], pods: IPv4Network) -> Iterator[Reason]:
    words, _, digits = row[2].partition(":")
    peer, port = _address(words), int(digits, 16)
    inside = peer.is_loopback or peer.is_unspecified or (peer in pods and peer != pods[1])
    # These two belong to no process, so CRIU would not see them: data would be lost, or the caller be reset.
    if protocol == "tcp" and row[3] == _HALF_OPEN:
        yield Reason(TRANSIENT, f"A connection from {peer} is half made. Try again soon.")
    elif protocol == "tcp" and _lingers(row):
        yield Reason(
            TRANSIENT, f"A connection that it has closed still has data for {peer} port {port}. Try again soon."
        )
    elif row[9] in sockets and not inside:
        # The far end knows the task by its host's address, which will not follow it.
        problem = (
            f"{sockets[row[9]].holder} has a {protocol.upper()} connection to {peer} port {port}, which would break."
        )
        yield Reason(
            TRANSIENT if port == interface_names.DNS_PORT else ReasonCode.OUTSIDE_CONNECTION, f"{problem} {ONCE_CLOSED}"
        )


def _address(words: str) -> IPv4Address | IPv6Address:
    address = ip_address(b"".join(bytes.fromhex(words[at : at + 8])[::-1] for at in range(0, len(words), 8)))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
