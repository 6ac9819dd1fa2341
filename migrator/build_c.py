"""Build hook: compiles the C parts into the wheel, or beside their source for an editable install."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "migrator/sojourn_migrator/native"
LIBRARY = ["-shared", "-fPIC"]
STATIC = ["-static", "-Wl,--gc-sections"]
PARTS = {
    "shepherd": (STATIC, ["shepherd.c"]),
    "seize": ([], ["seize.c", "tracer.c"]),
    "criu_preload.so": (LIBRARY, ["criu_preload.c", "reservations.c", "tracer.c"]),
    "usher.so": (LIBRARY, ["usher.c"]),
}


class CompilerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, PACKAGE)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        for name, (flags, sources) in PARTS.items():
            files = ["-o", package / name, *(package / source for source in sources)]
            try:
                subprocess.run([*compiler, "-Os", "-s", "-Wall", "-Wextra", *flags, *files], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise SystemExit(
                    f"Building Sojourn needs a C compiler and a static libc (gcc, libc6-dev): {error}"
                ) from None
            build_data["artifacts"].append(f"/{PACKAGE}/{name}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
