"""The records that describe a job's undo log, from which its changes to files are undone before a restart.

A *mark* is a point in a job's life. Mark 0 is its beginning, and each checkpoint has a higher mark than the last.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta
from msgspec.structs import astuple

from sojourn.model.homes import AbsolutePath, Home
from sojourn.model.reasons import Reason
from sojourn.model.record import Record, User

MAX_UNDO_FOLDERS = 64  # the most file systems on which one job can keep an undo log
Mark = Annotated[int, Meta(ge=0, lt=1 << 62)]


class UndoSpec(Record, frozen=True):
    """Says that a task's changes to files are logged. All tasks of a job write to the same log."""

    name: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,40}\Z")]  # The name of the job's folder on each file system.
    limit_bytes: int
    first_mark: Mark = 0  # This is higher for a task that joined its job after a checkpoint.


class UndoFolder(Record, frozen=True):
    """The place of a job's undo log on one file system."""

    top: AbsolutePath  # The top folder of the file system.
    path: AbsolutePath
    id: Annotated[str, Meta(max_length=64)] = ""  # This differs if the folder has been deleted and made again.


class ChangedFiles(StrEnum):
    """Says what to do with a file that cannot safely be put back, for example because somebody else has changed it."""

    HOLD = "hold"  # Change nothing, and let the user choose.
    KEEP = "keep"  # Leave that file as it is, and put the others back.
    UNDO = "undo"  # Put that file back too. The other writer's changes are taken away with the job's.


class UndoReport(Record, frozen=True):
    """Says which files differ from their state at a mark, and what became of them."""

    changed: int = 0  # The number of files and folders.
    examples: tuple[str, ...] = ()  # The paths of the first few.
    obstacles: tuple[Reason, ...] = ()  # If there are any, no file has been touched.
    taken_to: tuple[str, ...] = ()  # The folders that have what was taken away.
    kept: tuple[str, ...] = ()  # The first few paths that were left as they are.
    gone: tuple[UndoFolder, ...] = ()  # The folders of the log that no longer exist.

    def __add__(self, other: "UndoReport") -> "UndoReport":
        return UndoReport(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def names(self) -> str:
        shown = self.examples[:3]
        return ", ".join(shown) + (f" and {self.changed - len(shown):,} more" if self.changed > len(shown) else "")

    @property
    def sentence(self) -> str:
        """Describe an undo that has been carried out."""
        sentences = [f"Files were put back: {self.names}."] if self.changed else []
        sentences += [f"Left as they are: {', '.join(self.kept[:3])}."] if self.kept else []
        sentences += [f"What was taken away is in {' and '.join(self.taken_to)}."] if self.taken_to else []
        return " ".join(sentences)


class JobUndo(Record, frozen=True):
    """What the balancer stores about one job's undo log. It is stored before the job changes its first file."""

    user: User
    home: Home
    folders: tuple[UndoFolder, ...] = ()
    problem: str | None = None  # Why some changes are not in the log, if there are such changes.
    void_marks: tuple[int, ...] = ()  # The marks to which the files cannot be put back any more.
    is_tidied: bool = False  # The job has succeeded, and its log no longer keeps the files that it removed.
