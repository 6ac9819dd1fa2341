"""Errors that a person will read, each with the exit code that it stands for."""

from enum import StrEnum


class ErrorKind(StrEnum):
    FAILED = "failed"
    USAGE = "usage"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"  # the request was never sent, so nothing happened
    UNANSWERED = "unanswered"  # it was sent, and may have been carried out
    UNKNOWN = "unknown"
    ELSEWHERE = "elsewhere"  # the task is not on the host that was asked
    STANDBY = "standby"  # the balancer that was asked does not lead
    CANNOT_EXECUTE = "cannot-execute"
    NO_SUCH_COMMAND = "no-such-command"
    NOT_ADMITTED = "not-admitted"  # by one host, which says nothing of the others
    ADMISSION_UNKNOWN = "admission-unknown"
    ABORTED = "aborted"  # by the task's user or root; this is the code of a move's reason too
    CRIU = "criu"  # CRIU failed, and its log says more
    CONNECTION_IN_FLIGHT = "connection-in-flight"  # a dump met a connection that is not accepted yet


ACCESS_DENIED = (ErrorKind.NOT_ADMITTED, ErrorKind.ADMISSION_UNKNOWN)  # these are the codes of reasons too
_EXIT_CODES = {
    ErrorKind.USAGE: 2,
    ErrorKind.REFUSED: 3,
    ErrorKind.UNREACHABLE: 4,
    ErrorKind.UNANSWERED: 4,
    ErrorKind.UNKNOWN: 5,
}
_JOB_EXIT_CODES = {ErrorKind.CANNOT_EXECUTE: 126, ErrorKind.NO_SUCH_COMMAND: 127}
OWN_FAILURE = 125


class SojournError(Exception):
    """One or two plain sentences: what happened, to what, and what to do next."""

    def __init__(self, message: str, kind: ErrorKind = ErrorKind.FAILED) -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def is_unanswered(self) -> bool:
        """A daemon gave no answer, as opposed to a bad one."""
        return self.kind in (ErrorKind.UNREACHABLE, ErrorKind.UNANSWERED)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.kind, 1)

    @property
    def job_exit_code(self) -> int:
        """For `run` and `wait`, whose low codes belong to the job."""
        return _JOB_EXIT_CODES.get(self.kind, OWN_FAILURE)


class TaskElsewhere(SojournError):
    """The task is not on the host that was asked. `host` is where to ask next, if that host knows."""

    def __init__(self, host: str | None) -> None:
        super().__init__(host or "", ErrorKind.ELSEWHERE)  # Version 0.1 reads the host's name from the message.
        self.host = host


class UnhandledRequest(SojournError):
    """A peer refused a request without saying that a handler had seen it, so it may be too old to know the request."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorKind.REFUSED)


def too_new(what: object, found: int, known: int, kind: ErrorKind = ErrorKind.FAILED) -> SojournError:
    problem = f"{what} is of format {found}, from a later Sojourn; this one reads {known}."
    return SojournError(f"{problem} Upgrade Sojourn on this host.", kind)


def explain(error: BaseException) -> str:
    """An exception as part of a sentence, without Python's decoration."""
    if isinstance(error, OSError) and error.strerror:
        name = error.filename.decode(errors="replace") if isinstance(error.filename, bytes) else error.filename
        return f"{name}: {error.strerror}" if isinstance(name, str) else error.strerror
    return str(error).rstrip(".") or type(error).__name__
