"""`dscd pipeline` with real kernels, on three tiny stages in a copy of the package laid out as a wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest

import dscd

SETTINGS = "[smoke]\n[large]\neggs = 12\n[misspelt]\negs = 1\n"
HEADER = "import os, subprocess, sys, time\nfrom pathlib import Path\nrun = Path(run_dir)"
MIX = "(run / 'dough.txt').write_text(f'{eggs} eggs {recipe and Path(recipe, \"a.txt\").read_text()}')"
BAKE = "(run / 'cake').mkdir(exist_ok=True)\n(run / 'cake/slice.txt').write_text((run / 'dough.txt').read_text())"
SERVE = "(run / 'plate.txt').write_text((run / 'cake/slice.txt').read_text())"
INPUTS = """
from pathlib import Path
def inputs(parameters):
    return [Path(parameters["recipe"])] if parameters["recipe"] else []
"""
PREFLIGHT = """
from dscd.stages.run import Check
def preflight(parameters):
    return [Check(f"oven at {parameters['heat']}", parameters["heat"] < 300)]
"""
HANG = """
if Path("hang").exists():
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    print("pids", os.getpid(), *(child.pid for child in children), flush=True)
    time.sleep(600)
"""


class Kitchen:
    "An installed dscd whose stages are mix, bake and serve, and a folder to call it from."

    def __init__(self, top):
        self.site, self.home = top / "site", top / "my {work} año"
        self.home.mkdir()
        self.run = self.home / "outputs" / "smoke"
        shutil.copytree(Path(dscd.__file__).parent, self.site / "dscd", ignore=shutil.ignore_patterns("_bundle"))
        self.bundle = self.site / "dscd" / "_bundle"
        (self.bundle / "nbs" / "stages").mkdir(parents=True)
        (self.bundle / "settings.ini").write_text(SETTINGS)
        self.stage("01_mix", "eggs = 2\nrecipe = ''\nnote = ''", [], ["dough.txt"], MIX, module=INPUTS)
        self.bake(HANG, BAKE)
        self.stage("03_serve", "", ["cake"], ["plate.txt"], SERVE)
        self.environment = os.environ | {"PYTHONPATH": str(self.site), "JUPYTER_PATH": str(top / "jupyter")}
        decoy = top / "jupyter" / "kernels" / "python3"  # the user's own kernel must never be the one that starts
        decoy.mkdir(parents=True)
        (decoy / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "", "language": "python"}))

    def stage(self, name, parameters, reads, writes, *code, module=""):
        (self.site / "dscd" / "stages" / f"{name[3:]}.py").write_text(f"READS, WRITES = {reads}, {writes}\n{module}")
        cells = [f"run_dir = 'outputs/smoke'\n{parameters}", HEADER, *code]
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        nbformat.write(notebook, self.bundle / "nbs" / "stages" / f"{name}.ipynb")

    def bake(self, *code):
        self.stage("02_bake", "heat = 180.0\nfan = True", ["dough.txt"], ["cake"], *code, module=PREFLIGHT)

    def start(self, *arguments):
        command = [Path(sys.executable).with_name("dscd"), "pipeline", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(command, cwd=self.home, env=self.environment, **pipes)

    def call(self, *arguments, code=0):
        process = self.start(*arguments)
        self.out, self.err = process.communicate()
        assert process.returncode == code, self.err
        return [line[3:].split(":")[0] for line in self.err.splitlines() if ": running" in line]

    def refuse(self, *arguments):
        "The one line with which the command stops before any stage runs."
        assert self.call(*arguments, code=2) == []
        [line] = self.err.splitlines()
        return line

    def outlook(self, *arguments):
        self.call("--dry-run", *arguments)
        return [line.split(": ", 1)[1] for line in self.out.splitlines() if line.startswith("0")]


@pytest.fixture
def kitchen(tmp_path):
    return Kitchen(tmp_path)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    kitchen = Kitchen(tmp_path_factory.mktemp("finished"))
    assert kitchen.call() == ["mix", "bake", "serve"]
    return kitchen


@pytest.fixture
def finished(finished_run, kitchen):
    "A finished run, moved to another folder."
    shutil.copytree(finished_run.bundle, kitchen.bundle, dirs_exist_ok=True)
    shutil.copytree(finished_run.run, kitchen.run)
    return kitchen


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_saves_its_notebooks_and_prints_its_folder(finished_run):
    assert finished_run.out == f"{finished_run.run}\n"
    assert (finished_run.run / "plate.txt").read_text() == "2 eggs "
    for name in ("01_mix", "02_bake", "03_serve"):
        cells = nbformat.read(finished_run.run / f"{name}.ipynb", 4).cells
        assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))


def test_a_second_run_does_nothing(finished):
    before = contents(finished.home)
    assert finished.call() == []
    assert contents(finished.home) == before


def test_parameters_arrive_typed_and_as_text_on_this_interpreter(kitchen):
    show = "import json\n(run / 'dough.txt').write_text(json.dumps([eggs, heat, fan, note, sys.executable]))"
    kitchen.stage("01_mix", "eggs = 2\nheat = 1.0\nfan = True\nnote = ''", [], ["dough.txt"], show, "print('\\x1b[2J')")
    (kitchen.home / "psutil.py").write_text("raise SystemExit('imported from the folder of the caller')")
    note = '"; import os # {eggs} \\n 100% $HOME ñ\n'
    kitchen.call("--profile", "large", "--to", "mix", "-p", "heat", "7", "-p", "fan", "no", "-p", "note", note)
    *values, interpreter = json.loads((kitchen.home / "outputs/large/dough.txt").read_text())
    assert values == [12, 7.0, False, note]
    assert Path(interpreter).parent == Path(sys.executable).parent
    assert "\\x1b[2J" in kitchen.err and "\x1b" not in kitchen.err


def test_a_later_stage_runs_only_if_its_input_came_out_different(finished):
    assert finished.call("-p", "note", "the dough stays the same") == ["mix"]
    assert finished.call("-p", "eggs", "3") == ["mix", "bake", "serve"]
    assert (finished.run / "plate.txt").read_text() == "3 eggs "


def test_a_folder_that_a_stage_lists_is_the_callers_and_is_watched(kitchen):
    (kitchen.home / "book").mkdir()
    (kitchen.home / "book" / "a.txt").write_text("and sugar")
    arguments = ["--to", "mix", "-p", "recipe", "book", "-p", "note", "local"]
    kitchen.call(*arguments)
    assert (kitchen.run / "dough.txt").read_text() == "2 eggs and sugar"
    (kitchen.home / "book" / "a.txt").touch()
    (kitchen.home / "local").mkdir()  # only named like a parameter
    assert kitchen.outlook(*arguments) == ["up to date"]
    (kitchen.home / "book" / "a.txt").write_text("and honey")
    assert kitchen.outlook(*arguments) == ["would run (a file that it reads from outside the run changed)"]


def test_a_changed_notebook_or_output_makes_a_stage_stale(finished):
    (finished.run / "plate.txt").unlink()
    assert finished.outlook() == ["up to date", "up to date", "would run (its output plate.txt is missing or changed)"]
    (finished.run / "cake" / "crumb.txt").touch()
    assert finished.outlook()[1:] == ["would run (its output cake is missing or changed)", "would run (cake changed)"]
    finished.bake(BAKE)
    assert finished.outlook()[1] == "would run (its notebook changed)"


def test_from_reruns_later_stages_and_leaves_earlier_ones_alone(finished):
    assert "-p eggs would have no effect" in finished.refuse("--from", "bake", "-p", "eggs", "3")
    assert finished.call("--from", "bake", "-p", "eggs", "2") == ["bake", "serve"]
    finished.call("--to", "mix", "-p", "eggs", "3")
    assert "older than its inputs: use --from bake" in finished.refuse("--from", "serve")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p egs 3", "no parameter 'egs': did you mean eggs?"),
        ("--profile misspelt", "no parameter 'egs'"),
        ("-p eggs many", "eggs must be a whole number"),
        ("-p run_dir elsewhere", "--run"),
        ("--profile huge", "no profile 'huge'"),
        ("--to fry", "no stage 'fry'"),
        ("--from serve --to mix", "comes after"),
        ("--from bake", "dough.txt: run the earlier stages first"),
        ("--run ../up", "one folder"),
        ("-p heat 400", "02_bake: oven at 400.0"),
    ],
)
def test_a_mistake_stops_the_run_before_any_stage(kitchen, arguments, message):
    assert message in kitchen.refuse(*arguments.split())
    assert {path.name for path in contents(kitchen.home)} <= {".lock"}


def test_earlier_results_are_not_written_over(finished):
    (finished.home / "outputs" / "mine").mkdir()
    (finished.home / "outputs" / "mine" / "plate.txt").write_text("my results")
    before = contents(finished.home)
    assert "holds a smoke run" in finished.refuse("--profile", "large", "--run", "smoke")
    assert "was not made by dscd pipeline" in finished.refuse("--run", "mine")
    assert contents(finished.home).items() >= before.items()
    (finished.run / "run.json").write_text('{"version": 2, "profile": "smoke", "stages": {}}')
    assert "another version" in finished.refuse()


def test_a_dry_run_shows_parameters_and_checks_and_writes_nothing(kitchen):
    assert kitchen.outlook() == ["would run (it has not run)"] * 3
    assert "  heat = 180.0\n  fan = true\n  ok: oven at 180.0\n" in kitchen.out
    kitchen.call("--dry-run", "-p", "heat", "400", code=2)
    assert "FAILED: oven at 400.0" in kitchen.out and "03_serve" in kitchen.out
    assert list(kitchen.home.iterdir()) == []


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("#| eval: false\n1 / 0", "failed in cell [4] `1 / 0`: ZeroDivisionError: division by zero"),
        ("!exit 3", "failed in cell [4] `!exit 3`: CalledProcessError"),
        ("sys.exit(0)", "failed in cell [4] `sys.exit(0)`: it exited early"),
        ("os._exit(1)", "failed in cell [4] `os._exit(1)`: Kernel died"),
        ("import shutil; shutil.rmtree(run / 'cake')", "did not write cake"),
    ],
)
def test_a_failure_names_the_stage_and_cell_and_is_not_taken_for_done(finished, cell, message):
    finished.bake(cell)
    assert finished.call(code=2) == ["bake"]
    assert finished.err.splitlines()[-1].startswith(f"dscd: error: stage 02_bake {message}")
    assert "Traceback" not in finished.err
    assert finished.outlook()[1] == "would run (it did not finish)"
    assert "use --from bake" in finished.refuse("--from", "serve")


def wait_until_dead(process):
    "A zombie counts: in a container, nothing may ever collect it."
    for _ in range(600):
        with suppress(psutil.TimeoutExpired, psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            process.wait(0.1)
        if not process.is_running():
            return True
    process.kill()
    return False


@pytest.mark.parametrize(("kill", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_kill_leaves_no_process_and_the_run_resumes(kitchen, kill, code):
    (kitchen.home / "hang").touch()
    with kitchen.start() as runner:
        try:
            pids = next(line for line in runner.stderr if line.startswith("pids"))  # it arrives while the cell runs
            processes = [psutil.Process(int(pid)) for pid in pids.split()[1:]]
            assert "another dscd pipeline is working" in kitchen.refuse()
        finally:
            runner.send_signal(kill)
        assert (runner.stderr.read(), runner.wait()) == ("", code)
    assert [wait_until_dead(process) for process in processes] == [True] * 3
    (kitchen.home / "hang").unlink()
    assert kitchen.call() == ["bake", "serve"]
    assert (kitchen.run / "plate.txt").read_text() == "2 eggs "
