"""Keepers, page loaders and forwarders outlive an upgrade, so they must import no part of Sojourn after they start."""

import ast
import subprocess
import sys
from pathlib import Path

LIST_FILES = """if True:
    import sys, sojourn_migrator.keeper.__main__, sojourn_migrator.network.forwarder
    import sojourn_migrator.home.server.__main__
    print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("sojourn")), sep="\\n")
"""


def late_imports(path):
    """Yield the name of each module that a file imports inside a function."""
    tree = ast.parse(Path(path).read_text())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_functions_import_only_from_the_standard_library():
    paths = subprocess.check_output([sys.executable, "-c", LIST_FILES], text=True).splitlines()
    late = [(path, name) for path in paths for name in late_imports(path)]
    foreign = [name for _, name in late if name.partition(".")[0] not in sys.stdlib_module_names]
    assert foreign == ["sojourn_migrator.home.client.process"]  # A keeper imports this while it builds its pod.
