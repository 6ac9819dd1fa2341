"""Connects the client to libfuse 3, through the library handle and the structures of the binding mfusepy.

mfusepy follows the layout of those structures, which differs between releases of libfuse. Its own classes wrap only
libfuse's interface of paths, in which two links to one file are two files and a deleted open file needs a hidden name.
So the callbacks here are those of the interface of inodes. pyfuse3 wraps that interface, but has no locks and no holes.
"""

import ctypes
import errno
import os
from collections.abc import Callable, Iterable
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from sojourn.model.homes import FileStatus
from sojourn_migrator.home import support
from sojourn_migrator.home.wire import FolderEntry

os.environ["FUSE_LIBRARY_PATH"] = support.library()  # Otherwise mfusepy prefers libfuse 2, and runs ldconfig.
import mfusepy

OpenInfo = Any  # struct fuse_file_info, which is valid only during a callback
_library = ctypes.CDLL(support.library())
_stat, _flock, _info = mfusepy.c_stat, mfusepy.c_flock_t, mfusepy.fuse_file_info
_TYPES = {"n": c_uint64, "s": c_char_p, "i": c_int, "u": c_uint, "z": c_size_t, "o": c_int64, "p": c_void_p}
_TYPES |= {"f": POINTER(_info), "t": POINTER(_stat), "l": POINTER(_flock)}
# The members of struct fuse_lowlevel_ops after `init`, in order. The letters are the types of the arguments that follow
# the request and the node. A member without a method is left to the kernel's fallback.
_CALLBACKS = dict(  # noqa: C408
    destroy="", lookup="s", forget="n", getattr="f", setattr="tif", readlink="", mknod="sun", mkdir="su", unlink="s",
    rmdir="s", symlink="ns", rename="snsu", link="ns", open="f", read="zof", write="pzof", flush="f", release="f",
    fsync="if", opendir="f", readdir="zof", releasedir="f", fsyncdir="if", statfs="", setxattr="spzi", getxattr="sz",
    listxattr="z", removexattr="s", access="i", create="suf", getlk="fl", setlk="fli", bmap="", ioctl="", poll="",
    write_buf="", retrieve_reply="", forget_multi="", flock="fi", fallocate="ioof", readdirplus="", copy_file_range="",
    lseek="oif",
)  # fmt: skip


class _Entry(ctypes.Structure):
    """struct fuse_entry_param"""

    _fields_ = (
        ("node", c_uint64), ("generation", c_uint64), ("status", _stat), ("status_seconds", c_double),
        ("name_seconds", c_double),
    )  # fmt: skip


class _Arguments(ctypes.Structure):
    """struct fuse_args"""

    _fields_ = (("count", c_int), ("values", POINTER(c_char_p)), ("allocated", c_int))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library, f"fuse_{name}")
    function.restype, function.argtypes = result, arguments
    return function


_session_new = _function("session_new", c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
_session_mount = _function("session_mount", c_int, c_void_p, c_char_p)
_receive = _function("session_receive_buf", c_int, c_void_p, c_void_p)
_process = _function("session_process_buf", None, c_void_p, c_void_p)
_invalidate = _function("lowlevel_notify_inval_inode", c_int, c_void_p, c_uint64, c_int64, c_int64)
_context = _function("req_ctx", POINTER(c_uint * 4), c_void_p)  # uid, gid, PID and umask
_interrupted = _function("req_interrupted", c_int, c_void_p)
_add_entry = _function("add_direntry", c_size_t, c_void_p, c_void_p, c_size_t, c_char_p, c_void_p, c_int64)
_REPLIES = {
    name: _function(f"reply_{name}", c_int, c_void_p, *arguments)
    for name, arguments in {
        "err": (c_int,), "none": (), "entry": (c_void_p,), "create": (c_void_p, c_void_p), "attr": (c_void_p, c_double),
        "readlink": (c_char_p,), "open": (c_void_p,), "write": (c_size_t,), "buf": (c_char_p, c_size_t),
        "statfs": (c_void_p,), "xattr": (c_size_t,), "lock": (c_void_p,), "lseek": (c_int64,),
    }.items()
}  # fmt: skip
_entry, _buffer = _Entry(), mfusepy.fuse_buf()
_status = _entry.status
_times = _status.st_atimespec, _status.st_mtimespec, _status.st_ctimespec


def _fill(status: FileStatus, inode: int) -> None:
    into = _status
    into.st_ino, into.st_mode, into.st_nlink, into.st_size = inode, status.mode, status.links, status.size
    into.st_uid, into.st_gid, into.st_rdev = status.uid, status.gid, status.special_device
    into.st_blksize, into.st_blocks = status.block_size, status.blocks
    for time, nanoseconds in zip(_times, (status.accessed_ns, status.modified_ns, status.changed_ns), strict=True):
        time.tv_sec, time.tv_nsec = divmod(nanoseconds, 10**9)


def _open_info(handle: int, keep_cache: bool, direct_io: bool) -> Any:
    return byref(_info(fh=handle, keep_cache=keep_cache, direct_io=direct_io))


class KernelRequest:
    """One request of the kernel's. Only the first reply counts, and each reply returns whether the kernel took it."""

    __slots__ = ("_pointer", "must_complete")

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer
        self.must_complete = False  # The request may not fail for a silent home, whoever has made it.

    @property
    def is_answered(self) -> bool:
        return not self._pointer

    @property
    def pid(self) -> int:
        """The thread that waits, by its id in the pod. This is 0 for the kernel and for a process outside the pod."""
        return self._context_field(2)

    @property
    def uid(self) -> int:
        return self._context_field(0)

    @property
    def umask(self) -> int:
        return self._context_field(3)

    def _context_field(self, index: int) -> int:
        """Return 0 once the request is answered, since libfuse has then freed it."""
        return int(_context(self._pointer)[0][index]) if self._pointer else 0

    @property
    def is_interrupted(self) -> bool:
        return not self._pointer or bool(_interrupted(self._pointer))

    def reply(self, kind: str, *values: object) -> bool:
        pointer, self._pointer = self._pointer, 0
        return bool(pointer) and not _REPLIES[kind](pointer, *values)

    def reply_entry(self, node: int, status: FileStatus, inode: int, seconds: float, name_seconds: float) -> bool:
        _fill(status, inode)
        _entry.node, _entry.status_seconds, _entry.name_seconds = node, seconds, name_seconds
        return self.reply("entry", byref(_entry))

    def reply_create(
        self, node: int, status: FileStatus, inode: int, seconds: float, handle: int, direct: bool
    ) -> bool:
        _fill(status, inode)
        _entry.node, _entry.status_seconds, _entry.name_seconds = node, seconds, seconds
        return self.reply("create", byref(_entry), _open_info(handle, False, direct))

    def reply_status(self, status: FileStatus, inode: int, seconds: float) -> None:
        _fill(status, inode)
        self.reply("attr", byref(_status), seconds)

    def reply_open(self, handle: int, keep_cache: bool = False, direct: bool = False) -> bool:
        return self.reply("open", _open_info(handle, keep_cache, direct))

    def reply_data(self, data: bytes) -> None:
        self.reply("buf", data, len(data))

    def reply_attribute(self, data: bytes, size: int) -> None:
        """Reply as getxattr(2) does: without a buffer, the caller wants to know the size."""
        if not size:
            self.reply("xattr", len(data))
        elif len(data) > size:
            self.reply("err", errno.ERANGE)
        else:
            self.reply_data(data)

    def reply_entries(self, entries: Iterable[FolderEntry], size: int) -> int:
        """Reply with as many entries as fit, and return their number."""
        buffer, used, count, status = ctypes.create_string_buffer(size), 0, 0, byref(_status)
        address = ctypes.addressof(buffer)
        for name, inode, kind, position in entries:
            _status.st_ino, _status.st_mode = inode, kind << 12
            if used + (length := _add_entry(None, address + used, size - used, name, status, position)) > size:
                break
            used, count = used + length, count + 1
        self.reply("buf", buffer, used)
        return count

    def reply_volume(self, numbers: tuple[int, ...]) -> None:
        names = ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail", "flag", "namemax")
        fields = {f"f_{name}": number for name, number in zip(names, numbers, strict=False)}
        self.reply("statfs", byref(mfusepy.c_statvfs(**fields)))

    def reply_lock(self, kind: int, start: int = 0, length: int = 0) -> None:
        self.reply("lock", byref(_flock(l_type=kind, l_start=start, l_len=length)))


def _initialize(_: int, connection: Any) -> None:
    # The home applies the umask, because a folder's default ACL overrides it.
    connection.contents.enable_capability(mfusepy.FuseCapability.DONT_MASK)
    connection.contents.disable_capability(mfusepy.FuseCapability.SPLICE_READ)
    connection.contents.max_background, connection.contents.congestion_threshold = 64, 48


class FuseSession:
    """One FUSE mount. `callback_for` returns the function for an operation's name, or None."""

    def __init__(self, fd: int, callback_for: Callable[[str], Callable[..., None] | None]) -> None:
        # No callback may be made before the client is forked. Under SELinux, libffi keeps them all in one shared file,
        # whose descriptor the client would close.
        initialize = ctypes.CFUNCTYPE(None, c_void_p, POINTER(mfusepy.fuse_conn_info))(_initialize)
        self._callbacks: list[Any] = [initialize]  # libfuse has only their addresses.
        for name, letters in _CALLBACKS.items():
            types = (c_void_p, c_char_p if name == "symlink" else c_uint64, *(_TYPES[letter] for letter in letters))
            self._callbacks.append((function := callback_for(name)) and ctypes.CFUNCTYPE(None, *types)(function))
        table = (c_void_p * len(self._callbacks))(*(ctypes.cast(one, c_void_p) for one in self._callbacks))
        arguments = _Arguments(1, (c_char_p * 2)(b"sojourn", None), 0)
        self._session = _session_new(byref(arguments), table, ctypes.sizeof(table), None)
        os.set_blocking(fd, False)
        if not self._session or _session_mount(self._session, b"/dev/fd/%d" % fd):
            raise OSError(errno.EINVAL, "libfuse did not take the mount")

    def process_request(self) -> bool:
        """Pass a waiting request to its callback, and return False if the file system is no longer mounted."""
        if (size := _receive(self._session, byref(_buffer))) > 0:
            _process(self._session, byref(_buffer))
        return bool(size)

    def invalidate_status(self, node: int) -> None:
        _invalidate(self._session, node, -1, 0)

    def invalidate_pages(self, node: int) -> None:
        """Write a file's dirty pages, and drop all its pages. This waits for the client, so it needs a thread."""
        _invalidate(self._session, node, 0, 0)
