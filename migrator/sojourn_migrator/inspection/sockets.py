"""Finds the sockets that keep a task from moving, and closes the connections that the task will make again."""

import fcntl
import os
import re
import select
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, ip_address

from sojourn.messages.commands import LOCAL_SOCKET
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec, within
from sojourn.system.libc import GENERIC, NATIVE
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import interface_names
from sojourn_migrator.refusal import REMEDY_CLOSE, TRANSIENT, display_path

# Clients keep their connections to these services open, and connect again when they find one closed.
RECONNECTING_SERVICES = (b"/var/lib/sss/pipes/nss", LOCAL_SOCKET.encode())
# These services answer one query on each connection, so a connection to them is soon gone.
_ONE_SHOT = (b"/run/systemd/userdb", b"/run/systemd/resolve", b"/run/nslcd", b"/var/run/nslcd", b"/var/run/nscd")
SIOCUNIXFILE = 0x89E0
_HANG_UP_SECONDS = 0.5
_CONNECT = str(NATIVE.get("connect", GENERIC["connect"]))
_HALF_OPEN, _TIME_WAIT = "03", " 06 00000000:00000000 "  # as /proc/net/tcp shows SYN_RECV and TIME_WAIT


@dataclass(frozen=True)
class OpenSocket:
    """Describes one socket that a task has open."""

    process_label: str  # the phrase that names the first process in which the socket was seen
    family: int
    name: bytes = b""  # a Unix socket's own name, or else its peer's
    hung_up: bool = False
    udp_port: int = 0  # the local port of a UDP socket that is not connected
    peer: bytes = b""  # the name of a Unix socket's peer
    path: bytes = b""  # where the file of a Unix socket is now, as /proc shows it
    bound: bool = False  # whether a restore binds the socket to its name, which it does not do for a connection


def _name(handle: socket.socket) -> bytes:
    with suppress(OSError):
        return os.fsencode(handle.getsockname() or handle.getpeername())
    return b""


def _wait_for_hangup(handle: socket.socket, within_seconds: float) -> bool:
    return bool(syscalls.poll(handle.fileno(), select.POLLHUP, max(within_seconds, 0)))


def _open_udp_port(handle: socket.socket) -> int:
    if handle.type != socket.SOCK_DGRAM or handle.family not in (socket.AF_INET, socket.AF_INET6):
        return 0
    with suppress(OSError):
        handle.getpeername()
        return 0
    return int(handle.getsockname()[1])


def describe(pid: int, fd: int, holder: str) -> OpenSocket:
    with syscalls.borrowed_socket(pid, fd, syscalls.FastSocket) as handle:
        if handle.family != socket.AF_UNIX:
            return OpenSocket(holder, handle.family, udp_port=_open_udp_port(handle))
        own, peer, bound = handle.getsockname(), b"", True
        with suppress(OSError):
            peer, bound = os.fsencode(handle.getpeername()), handle.type == socket.SOCK_DGRAM
        hung_up = not own and _wait_for_hangup(handle, 0)
        return OpenSocket(holder, handle.family, _name(handle), hung_up, peer=peer, path=_path(handle), bound=bound)


def _path(handle: socket.socket) -> bytes:
    try:
        file = fcntl.ioctl(handle, SIOCUNIXFILE)  # an O_PATH descriptor
    except FileNotFoundError:
        return b""
    with syscalls.closing_fd(file):
        return os.readlink(b"/proc/self/fd/%d" % file)


def has_descriptors_waiting(pid: int, fd: int) -> bool:
    """Return whether a Unix socket has been sent descriptors that nobody has received yet."""
    return bool(re.search(r"^scm_fds: [1-9]", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE))


def hang_up(pids: list[int]) -> None:
    """Shut down the stopped processes' connections to the services in `RECONNECTING_SERVICES`.

    The processes connect again on whichever host they continue.
    """
    table = os.fsencode(read(f"/proc/{pids[0]}/net/unix")) if pids else b""
    if not any(name in table for name in RECONNECTING_SERVICES):
        return
    deadline = time.monotonic() + _HANG_UP_SECONDS
    for pid in pids:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            if os.readlink(f"/proc/{pid}/fd/{fd}").startswith("socket:"):
                with syscalls.borrowed_socket(pid, int(fd)) as handle:
                    is_unix_client = handle.family == socket.AF_UNIX and not handle.getsockname()
                    if is_unix_client and _name(handle) in RECONNECTING_SERVICES:
                        handle.shutdown(socket.SHUT_WR)  # A reply that is on its way still arrives.
                        _wait_for_hangup(handle, deadline - time.monotonic())


def has_just_connected(pids: list[int]) -> bool:
    """Return whether a stopped thread is in a connect() that has succeeded but not yet returned.

    The restored thread would repeat the call, which would then fail.
    """
    for pid in pids if pids and re.search(r"^TCP6?: inuse [1-9]", _sockstat(pids[0]), re.MULTILINE) else ():
        for thread in os.listdir(f"/proc/{pid}/task"):
            if (call := read(f"/proc/{pid}/task/{thread}/syscall").split())[:1] == [_CONNECT]:
                with suppress(OSError), syscalls.borrowed_socket(pid, int(call[1], 16)) as handle:
                    if handle.family != socket.AF_UNIX and handle.type == socket.SOCK_STREAM and handle.getpeername():
                        return True
    return False


def _sockstat(host_pid: int) -> str:
    return read(f"/proc/{host_pid}/net/sockstat") + read(f"/proc/{host_pid}/net/sockstat6")


def unix_obstacle(opened: OpenSocket, *, travels: bool) -> Reason | None:
    """Return the obstacle that a Unix socket is to a move, if it is one.

    `travels` says whether the socket's other end moves with the task. It is ignored for the known services.
    """
    name = display_path(opened.name.replace(b"\0", b"@"))
    if opened.hung_up:
        return None
    if opened.name in RECONNECTING_SERVICES or within(opened.name, _ONE_SHOT):
        return Reason(TRANSIENT, f"{opened.process_label} is in the middle of a query to {name}. Try again soon.")
    if travels:
        return None
    what = f"the socket {name}, which belongs to this host" if name else "a socket whose other end stays here"
    return Reason(ReasonCode.HOST_SOCKET, f"{opened.process_label} uses {what}. {REMEDY_CLOSE}")


def obstacles(host_pid: int, sockets: dict[str, OpenSocket], spec: TaskSpec) -> Iterator[Reason]:
    """Yield the obstacles among the sockets of a pod. `host_pid` is any of its processes; `sockets` is by inode."""
    counts = _sockstat(host_pid)
    for protocol in ("tcp", "udp"):
        # Reading a socket table walks that of the whole machine, which takes milliseconds even for an empty pod.
        if re.search(rf"^{protocol.upper()}6?: inuse [1-9]", counts, re.MULTILINE):
            pods = IPv4Interface(spec.address).network
            for row in _rows(host_pid, protocol):
                yield from _ip_obstacles(protocol, row, sockets, pods)
    own_names = {opened.name for opened in sockets.values() if opened.path}
    for opened in sockets.values():
        if opened.path and (reason := _file_obstacle(opened, spec)):
            yield reason
        if opened.peer[:1] not in (b"", b"\0") and opened.peer not in own_names:
            travels = spec.is_own(opened.peer)
            if reason := unix_obstacle(replace(opened, name=opened.peer), travels=travels):
                yield reason


def _file_obstacle(opened: OpenSocket, spec: TaskSpec) -> Reason | None:
    """Return an obstacle if a Unix socket's file could not be created again in the same place.

    CRIU binds a socket by its original name, and resolves a relative name in the folder where the file is now.
    """
    path, is_absolute = opened.path.removesuffix(syscalls.DELETED), opened.name.startswith(b"/")
    # The file is gone and only the name is left, as for every connection that has been restored before.
    if not opened.bound and path != opened.path:
        path = os.path.normpath(os.path.join(PRIVATE_FOLDERS[0], opened.name))
    if not spec.is_own(path):
        return unix_obstacle(replace(opened, name=path), travels=False)
    if is_absolute:
        is_in_place = not opened.bound or path != opened.path or path == os.path.normpath(opened.name)
    else:
        is_in_place = path.endswith(b"/" + opened.name.removeprefix(b"./"))
    if b".." in opened.name.split(b"/") or (is_absolute and not spec.is_own(opened.name)):
        problem = f"has a socket named {display_path(opened.name)}, which could lead out of the task's own folders."
    elif is_in_place:
        return None
    else:
        problem = f"has a socket that was bound as {display_path(opened.name)} and is now at {display_path(path)}."
    return Reason(ReasonCode.HOST_SOCKET, f"{opened.process_label} {problem} {REMEDY_CLOSE}")


def has_inner_connections(host_pid: int, address: str) -> bool:
    """Return whether the pod has a TCP connection to itself."""
    # Such a connection has two sockets in the pod.
    if sum(map(int, re.findall(r"^TCP6?: inuse (\d+)", _sockstat(host_pid), re.MULTILINE))) < 2:
        return False
    peers = (_address(row[2].partition(":")[0]) for row in _rows(host_pid, "tcp") if row[9] != "0")
    return any(peer.is_loopback or peer == IPv4Interface(address).ip for peer in peers)


def unsettled_connections(host_pid: int) -> set[tuple[str, str]]:
    """Return the two addresses of each TCP connection that is half open, or closed with data still to send."""
    return {(row[1], row[2]) for row in _rows(host_pid, "tcp") if row[3] == _HALF_OPEN or _is_closed_with_data(row)}


def _is_closed_with_data(row: list[str]) -> bool:
    return row[9] == "0" and int(row[4].partition(":")[0], 16) > 0


def _rows(host_pid: int, protocol: str) -> Iterator[list[str]]:
    """Yield the fields of each socket in /proc/net.

    Field 1 is the local address, 2 the peer's, 3 the state, 9 the inode.
    """
    for table in (protocol, f"{protocol}6"):
        lines = read(f"/proc/{host_pid}/net/{table}").splitlines()[1:]
        # Skip TIME_WAIT, since a server can have thousands of such sockets.
        yield from (line.split() for line in lines if _TIME_WAIT not in line)


def _ip_obstacles(protocol: str, row: list[str], sockets: dict[str, OpenSocket], pods: IPv4Network) -> Iterator[Reason]:
    hex_ip, _, digits = row[2].partition(":")
    peer, port = _address(hex_ip), int(digits, 16)
    inside = peer.is_loopback or peer.is_unspecified or (peer in pods and peer != pods[1])
    # The first two kinds belong to no process, so CRIU would miss them: the client would be reset, or data be lost.
    if protocol == "tcp" and row[3] == _HALF_OPEN:
        yield Reason(TRANSIENT, f"A connection from {peer} is not fully established yet. Try again soon.")
    elif protocol == "tcp" and _is_closed_with_data(row):
        yield Reason(TRANSIENT, f"A closed connection still has data to send to {peer} port {port}. Try again soon.")
    elif row[9] in sockets and not inside:
        # The peer knows the task by its host's address, which does not follow the task.
        problem = f"has a {protocol.upper()} connection to {peer} port {port}, which would break."
        code = TRANSIENT if port == interface_names.DNS_PORT else ReasonCode.OUTSIDE_CONNECTION
        yield Reason(code, f"{sockets[row[9]].process_label} {problem} {REMEDY_CLOSE}")


@lru_cache(maxsize=1024)
def _address(hex_ip: str) -> IPv4Address | IPv6Address:
    address = ip_address(b"".join(bytes.fromhex(hex_ip[at : at + 8])[::-1] for at in range(0, len(hex_ip), 8)))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
