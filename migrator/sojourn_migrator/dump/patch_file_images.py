"""Patches CRIU's images of a task's files, where CRIU would restore a file wrongly, unsafely or not at all."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.criu import image, image_names
from sojourn_migrator.criu.image_names import FILES_IMAGE, LOCKS_IMAGE, REMAPS_IMAGE
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.dump import check_images
from sojourn_migrator.inspection.isolation import HOST, POD
from sojourn_migrator.messages.keeper import SUPPORT_FOLDER, RuntimeState
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal

_LONGEST_DELETED_NAME = 255 - len(".cr.ffffffff.ghost")
Images = dict[str, bytes]  # The contents of image files, by name.


def read(folder: Path) -> Images:
    """Read the images that `patch` needs."""
    paths = (folder / name for name in (FILES_IMAGE, REMAPS_IMAGE, LOCKS_IMAGE))
    images = {path.name: path.read_bytes() for path in paths if path.exists()}
    if FILES_IMAGE not in images:
        raise SojournError("The task has resumed, and its dump is gone: the migrator was silent for too long.")
    return images


def patch(
    images: Images,
    criu: CriuInstallation,
    replacements: Mapping[bytes, tuple[str, int]],
    runtime: RuntimeState,
    spec: TaskSpec,
) -> Images:
    """Return the images that had to change. `replacements` has the new path and mode of each file that is copied."""
    files = list(map(criu.module(image_names.FILES_FORMAT).file_entry.FromString, image.records(images[FILES_IMAGE])))
    remap_format = criu.module(image_names.REMAPS_FORMAT)
    is_own = partial((HOST if runtime.clocks_ns else POD).is_own, spec)
    records = image.records(images.get(REMAPS_IMAGE, b""))
    kinds = {remap.orig_id: remap.remap_type for remap in map(remap_format.remap_file_path_entry.FromString, records)}
    deleted = {file for file, kind in kinds.items() if kind == remap_format.GHOST}
    for name in (file.reg.name for file in files if kinds.get(file.id) == remap_format.LINKED):
        if not is_own(os.fsencode(name)):  # CRIU would make links there, which is unsafe: see `_relocate`.
            problem = f"It has {name} open, which is deleted under that name and lives on under another."
            raise Refusal([Reason(ReasonCode.FILE_UNLINKED, f"{problem} {REMEDY_CLOSE}")])
    check_images.check(files, deleted, spec)
    changes = [_rearm(file.tfd) for file in files if file.HasField("tfd")]
    changes += [_relocate(file.reg, is_own) for file in files if file.id in deleted]
    changes += [_replace(file.reg, replacements) for file in files if file.HasField("reg") and file.id not in deleted]
    changes += [_drop_size(file.reg, spec) for file in files if file.HasField("reg") and file.id not in kinds]
    patched = {}
    if any(changes):
        patched[FILES_IMAGE] = image.with_records(images[FILES_IMAGE], (file.SerializeToString() for file in files))
    # These locks are taken again after the handover. CRIU would wait for the source's copy to release them.
    if (retaken := {(lock.pid, lock.fd) for lock in runtime.locks}) and LOCKS_IMAGE in images:
        entry = criu.module(image_names.LOCKS_FORMAT).file_lock_entry
        locks = map(entry.FromString, image.records(images[LOCKS_IMAGE]))
        rest = (lock.SerializeToString() for lock in locks if (lock.pid, lock.fd) not in retaken)
        patched[LOCKS_IMAGE] = image.with_records(images[LOCKS_IMAGE], rest)
    return patched


def _replace(file: Any, replacements: Mapping[bytes, tuple[str, int]]) -> bool:
    if replacement := replacements.get(os.fsencode(file.name)):
        file.name, file.mode = replacement
    return replacement is not None


def _drop_size(file: Any, spec: TaskSpec) -> bool:
    """Drop a shared file's size. CRIU refuses a file whose size has changed, but others may be appending to it."""
    if shared := file.HasField("size") and not file.build_id and not POD.travels(spec, os.fsencode(file.name)):
        file.ClearField("size")
    return bool(shared)


def _rearm(timer: Any) -> bool:
    """Rearm a periodic timerfd that has expired and has not been read.

    The kernel rearms such a timer only when it is read. Until then it shows no time left, which CRIU would restore as
    disarmed: the task would get its last ticks, and then wait for ever for the next.
    """
    if stalled := bool(timer.ticks and (timer.isec or timer.insec) and not (timer.vsec or timer.vnsec)):
        timer.vsec, timer.vnsec = timer.isec, timer.insec
    return stalled


def _relocate(file: Any, is_own: Callable[[bytes], bool]) -> bool:
    """Give a deleted file a name in the pod's support folder, if its old name is unsafe or too long.

    CRIU creates a deleted file again for an instant, with root's rights, under its old name. That path must not be one
    which others can see, or which the user can meanwhile point elsewhere. CRIU also adds a suffix to the name, for
    which a long name has no room.
    """
    path = os.fsencode(file.name)
    if unfit := not is_own(path) or len(os.path.basename(path)) > _LONGEST_DELETED_NAME:
        file.name = f"{SUPPORT_FOLDER}/deleted-{file.id}"
    return unfit
