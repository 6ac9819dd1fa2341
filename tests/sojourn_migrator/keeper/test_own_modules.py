import subprocess
import sys

import pytest

PROGRAM = """
import subprocess, sys
from pathlib import Path
from sojourn_migrator.keeper import own_modules
sys.path += [f"{Path.cwd()}/served/lib", f"{Path.cwd()}/served/absent"]
import package
own_modules.keep_importable(lambda path: b"/served/" in path, Path.cwd() / "spare")
subprocess.run(["mount", "--bind", "homes", "served"], check=True)
import package.late, top
print(package.late.whose, top.whose)
import planted
"""


@pytest.mark.root
def test_a_late_import_gets_this_hosts_module_and_never_the_homes(tmp_path):
    files = ["lib/package/__init__.py", "lib/package/late.py", "lib/top.py"]
    for folder, names in (("served", files), ("homes", [*files, "lib/planted.py", "absent/planted.py"])):
        for path in (tmp_path / folder / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"whose = {folder!r}")
    done = subprocess.run(
        ["unshare", "-m", sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.stdout == "served served\n"
    assert "No module named 'planted'" in done.stderr
