"""A build hook that compiles the C programs into the wheel, or beside their source for an editable install."""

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
PRELOAD_JOBS = ("user_ids", "process_tree", "descriptors", "open_files", "lazy_pages", "shared_memory", "ptrace")
TRACER_SOURCES = ["tracer.c", "vector_state.c"]
PRELOAD_SOURCES = ["criu_preload.c", *(f"preload_{job}.c" for job in PRELOAD_JOBS), "reservations.c", *TRACER_SOURCES]
# The flags and the source files of each program.
PARTS = {
    "shepherd": (STATIC, ["shepherd.c"]),
    "seize": ([], ["seize.c", *TRACER_SOURCES]),
    "selftest": ([], ["selftest.c"]),
    "criu_preload.so": (LIBRARY, PRELOAD_SOURCES),
    "usher.so": (LIBRARY, ["usher.c", "usher_init.c"]),
}


class CompilerHook(BuildHookInterface):
    """Compiles the C programs when Hatch builds the package, and marks the wheel as specific to this platform."""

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
