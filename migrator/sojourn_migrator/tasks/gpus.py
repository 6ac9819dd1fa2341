"""The GPUs that a host hands out: /dev/nvidia0 and up, as many as its configuration counts."""

import glob
import re

from msgspec.structs import replace

from sojourn.model.tasks import Launch
from sojourn.system.procfs import read

_VARIABLE = b"CUDA_VISIBLE_DEVICES="


def blocked_devices(count: int, given: tuple[int, ...]) -> tuple[str, ...]:
    """Return the devices that a task may not open, because it was not given them."""
    return tuple(f"/dev/nvidia{number}" for number in range(count) if number not in given)


def with_visible_devices(launch: Launch, given: tuple[int, ...]) -> Launch:
    """Return the launch with CUDA_VISIBLE_DEVICES set to the given GPUs.

    A GPU is named by its UUID if the driver has one, because CUDA numbers only the devices that it can open, and not
    all of the host's.
    """
    cards = (read(path) for path in glob.glob("/proc/driver/nvidia/gpus/*/information"))
    found = (re.search(r"GPU UUID:\s*(GPU-[\w-]+).*Device Minor:\s*(\d+)", card, re.DOTALL) for card in cards)
    names = {int(match[2]): match[1] for match in found if match}
    value = ",".join(names.get(number, str(number)) for number in given).encode()
    rest = (entry for entry in launch.environment if not entry.startswith(_VARIABLE))
    return replace(launch, environment=(*rest, _VARIABLE + value))
