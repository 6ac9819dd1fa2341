"""A wait that continues through `restart_syscall` is identified by the kernel function in which its thread sleeps."""

import pytest

from sojourn_migrator.linux.remote_syscalls import Registers
from sojourn_migrator.supplements.process.timed_waits import restarted_syscall

POLL, NANOSLEEP, FUTEX = 7, 35, 202
WITH_A_POINTER = Registers(*[0] * len(Registers._fields))._replace(rdi=0x7FFD00000000)


@pytest.mark.parametrize(
    ("function", "number"),
    [
        ("poll_schedule_timeout.constprop.0", POLL),
        ("futex_do_wait", FUTEX),
        ("hrtimer_nanosleep", NANOSLEEP),
        ("__do_sys_restart_syscall", NANOSLEEP),
        ("x64_sys_call", NANOSLEEP),
        ("request_wait_answer", None),
        ("do_freezer_trap", None),
        ("", None),
    ],
)
def test_the_kernel_function_identifies_the_call_or_leaves_it_unknown(function, number):
    assert restarted_syscall(function, WITH_A_POINTER) == number
