"""The one handle on the C library, and the numbers of the system calls that Sojourn makes or recognises."""

import ctypes
import os
from ctypes import c_int, c_long, c_ssize_t, c_ulong, c_void_p

# A function's types apply to every user of the handle, so they are declared here and nowhere else.
libc = ctypes.CDLL(None, use_errno=True)
libc.calloc.restype = c_void_p
libc.madvise.argtypes = c_void_p, ctypes.c_size_t, c_int
libc.prctl.argtypes = c_int, c_ulong, c_ulong, c_ulong, c_ulong
libc.process_vm_readv.restype = libc.shmat.restype = c_ssize_t
libc.process_vm_readv.argtypes = c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong
libc.shmat.argtypes = c_int, c_void_p, c_int


def _numbers(**own: int) -> dict[str, int]:
    """Add the calls from Linux 5.1 on, which have the same number on every architecture."""
    return dict(
        own, move_mount=429, open_tree=428, fsopen=430, fsconfig=431, fsmount=432, fspick=433, openat2=437,
        pidfd_getfd=438, process_madvise=440, epoll_pwait2=441, mount_setattr=442, landlock_create_ruleset=444,
        futex_waitv=449, cachestat=451, mseal=462,
    )  # fmt: skip


SYSCALLS = {
    "x86_64": _numbers(
        read=0, close=3, poll=7, mmap=9, munmap=11, rt_sigaction=13, readv=19, select=23, msync=26, mincore=27,
        shmat=30, pause=34, nanosleep=35, getitimer=36, setitimer=38, connect=42, accept=43, recvfrom=45, recvmsg=47,
        listen=50, wait4=61, semop=65, shmdt=67, msgsnd=69, msgrcv=70, fcntl=72, flock=73, rt_sigtimedwait=128,
        rt_sigsuspend=130, personality=135, mlockall=151, modify_ldt=154, prctl=157, arch_prctl=158, futex=202,
        io_submit=209, restart_syscall=219, semtimedop=220, timer_settime=223, timer_gettime=224, clock_nanosleep=230,
        epoll_wait=232, mbind=237, set_mempolicy=238, get_mempolicy=239, mq_timedsend=242, mq_timedreceive=243,
        mq_notify=244, waitid=247, keyctl=250, ioprio_set=251, ioprio_get=252, pselect6=270, ppoll=271,
        set_robust_list=273, get_robust_list=274, epoll_pwait=281, accept4=288, eventfd2=290, kcmp=312,
        sched_setattr=314, sched_getattr=315, userfaultfd=323, mlock2=325, pkey_mprotect=329, pkey_alloc=330,
        pkey_free=331, io_pgetevents=333, rseq=334, setgroups=116, setresuid=117, perf_event_open=298,
    ),
    "aarch64": _numbers(
        ioprio_set=30, ioprio_get=31, futex=98, nanosleep=101, clock_nanosleep=115, restart_syscall=128, connect=203,
        keyctl=219, kcmp=272, sched_setattr=274, sched_getattr=275, userfaultfd=282, rseq=293, setgroups=159,
        setresuid=147, perf_event_open=241,
    ),
    "riscv64": _numbers(
        ioprio_set=30, ioprio_get=31, keyctl=219, kcmp=272, sched_setattr=274, sched_getattr=275, userfaultfd=282,
        setgroups=159, setresuid=147, perf_event_open=241,
    ),
    "ppc64le": _numbers(
        keyctl=271, ioprio_set=273, ioprio_get=274, connect=328, kcmp=354, sched_setattr=355, sched_getattr=356,
        userfaultfd=364, setgroups=81, setresuid=164,
    ),
    "s390x": _numbers(keyctl=280, kcmp=343, connect=362, setgroups=206, setresuid=208),
}  # fmt: skip
NATIVE = SYSCALLS.get(os.uname().machine, _numbers())
X86_64 = SYSCALLS["x86_64"]  # Calls inside a traced task are made only on this architecture.
GENERIC = SYSCALLS["aarch64"]  # Newer architectures share these numbers, from asm-generic/unistd.h.


def checked(result: int, subject: str | bytes | None = None) -> int:
    """Return the result of a libc function, or raise its errno as an OSError that names the subject."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)
    return result


def syscall(name: str, *arguments: int) -> int:
    """Make a system call. It fails with ENOSYS if the table has no number for it on this architecture."""
    number = NATIVE.get(name, -1)
    result: int = libc.syscall(*map(c_long, (number, *arguments)))
    return result if result >= 0 else checked(result, f"system call {number}")
