"""The notebooks are the source: `dscd/` is their export, they are clean, and floors import downwards only."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FLOORS = {"core": 1, "reading": 2, "models": 2, "pairs": 3, "scoring": 3, "engines": 4, "training": 4}
FLOORS |= {"stages": 5, "studies": 5, "app": 6}


def contents(folder, pattern):
    paths = (path for path in folder.rglob(pattern) if ".ipynb_checkpoints" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def differing(one, other):
    return sorted(name for name in one | other if one.get(name) != other.get(name))


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def nbdev(command, folder):
    subprocess.run([Path(sys.executable).with_name(command)], cwd=folder, check=True, stdin=subprocess.DEVNULL)


def test_package_is_the_export_of_the_notebooks(copy):
    nbdev("nbdev-export", copy)
    assert differing(contents(copy / "dscd", "*.py"), contents(ROOT / "dscd", "*.py")) == [], "run scripts/export.sh"


def test_notebooks_are_clean(copy):
    nbdev("nbdev-clean", copy)
    assert differing(contents(copy / "nbs", "*.ipynb"), contents(ROOT / "nbs", "*.ipynb")) == [], (
        "run scripts/export.sh"
    )


def test_notebooks_have_no_outputs():
    "Outputs hold paths of the machine that ran them, and text of other people's documents."
    notebooks = contents(ROOT / "nbs", "*.ipynb")
    assert [name for name, text in notebooks.items() if '"output_type":' in text] == [], "run scripts/export.sh"


def test_no_floor_imports_from_above():
    upward = []
    for path in (ROOT / "dscd").glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.level == 2 or (node.module or "").startswith("dscd.")):
                folder = node.module.removeprefix("dscd.").split(".")[0]
                if folder != path.parent.name and FLOORS[folder] >= FLOORS[path.parent.name]:
                    upward.append(f"{path.parent.name}/{path.name} imports {node.module}")
    assert upward == []


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("dscd"), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "check" in done.stdout and "dscd.app.cli" in imported
    assert not imported & {"torch", "transformers"}
