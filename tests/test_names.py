"""The names in the source are unambiguous, and the manual explains each one that users see."""

import ast
import re
from collections import defaultdict

import pytest

from sojourn.model.reasons import ReasonCode
from tests.manual import ROOT

PACKAGES = ("src/sojourn", "monitor/sojourn_monitor", "migrator/sojourn_migrator", "vm-testbed/sojourn_testbed")
# Every state machine has these parts, and code always writes them after the machine's name, as in `source.Phase`.
STATE_MACHINE_PARTS = {"Phase", "State", "Do", "Failed", "Restarted"}
STATE_MACHINE_FOLDERS = {"protocol", "lifecycle"}


def public_classes(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield path.relative_to(ROOT / package), node


@pytest.mark.parametrize("package", PACKAGES)
def test_no_two_classes_of_a_package_share_a_name(package):
    places = defaultdict(list)
    for path, node in public_classes(package):
        if not (node.name in STATE_MACHINE_PARTS and path.parent.name in STATE_MACHINE_FOLDERS):
            places[node.name].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


@pytest.mark.parametrize("package", PACKAGES)
def test_each_public_class_says_what_it_is_for(package):
    assert [f"{path}: {node.name}" for path, node in public_classes(package) if not ast.get_docstring(node)] == []


def test_the_manual_explains_each_reason_code_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/reasons.md").read_text(), re.MULTILINE)
    assert {code for cell in first_cells for code in re.findall(r"`(.*?)`", cell)} == set(ReasonCode)


def test_each_file_in_the_map_of_the_code_exists():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Map of the code")[2].partition("\n## ")[0]
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", page)
    assert len(paths) > 40
    folders = (ROOT, ROOT / "src", ROOT / "migrator/sojourn_migrator")
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
