"""`dscd check` as a user runs it. The documents here are model-written."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CLASH = "# Pool\n\nThe pool opens at 7 am on weekdays. Towels are free.\n\nOn weekdays the pool opens at 9 am.\n"
CLEAN = "The pool opens at 7 am. Towels are free. Children must come with an adult.\n"


@pytest.mark.slow
def test_a_folder_with_a_broken_file_is_still_checked(dscd_command, tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(256)))
    (tmp_path / "b.md").write_text(CLASH)
    (tmp_path / "c.txt").write_text(CLEAN)
    done = dscd_command("check", ".", "--format", "json", "--exit-zero")
    broken, clash, clean = json.loads(done.stdout)["documents"]
    assert done.returncode == 2
    assert [report["status"] for report in (broken, clash, clean)] == ["error", "contradiction", "clean"]
    assert done.stderr.startswith("a.txt: error: not a text file") and done.stderr.count("\n") == 1
    (finding,) = clash["findings"]
    assert [quote["line"] for quote in finding["evidence"]] == [3, 5]
    assert all(CLASH[quote["start"] : quote["end"]] == quote["text"] for quote in finding["evidence"])
    assert 0 < clean["score"] < clash["score"] <= 1


@pytest.mark.slow
def test_exit_codes_on_standard_input(dscd_command):
    found = dscd_command("check", "-", stdin=CLASH)
    assert (found.returncode, found.stderr) == (1, "")
    assert found.stdout.startswith("<stdin>:3:1: contradiction") and "5 | On weekdays" in found.stdout
    quiet = dscd_command("check", "-", "--threshold", "1", stdin=CLASH, HF_HUB_OFFLINE="1")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")


@pytest.mark.slow
def test_run_script_shows_the_example_from_any_folder(tmp_path):
    done = subprocess.run(["bash", ROOT / "scripts/run.sh"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout.startswith("examples/travel-policy.md:12:1: contradiction")
    assert "within 30 days" in done.stdout and "within 10 days" in done.stdout


def test_a_model_that_cannot_be_downloaded_is_one_line(dscd_command, tmp_path):
    with socket.socket() as closed:  # bound and not listening: it refuses connections
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = dscd_command("check", "-", stdin=CLEAN, **hub)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot download the model" in done.stderr and done.stderr.count("\n") == 1


def test_a_missing_file_is_an_error(dscd_command):
    done = dscd_command("check", "gone\x1b[2J.md")
    assert (done.returncode, done.stderr) == (2, "gone\\x1b[2J.md: error: No such file or directory\n")


def test_output_never_replaces_an_input(dscd_command, tmp_path):
    (tmp_path / "a.md").write_text(CLEAN)
    assert dscd_command("check", ".", "--output", "a.md").returncode == 2
    assert (tmp_path / "a.md").read_text() == CLEAN


def test_output_goes_through_a_link_and_never_to_a_folder(dscd_command, tmp_path):
    (tmp_path / "empty.md").touch()
    (tmp_path / "latest.json").symlink_to("report.json")
    assert dscd_command("check", "empty.md", "--format", "json", "--output", "latest.json").returncode == 0
    assert json.loads((tmp_path / "report.json").read_text())["documents"][0]["status"] == "clean"
    assert "is a folder" in dscd_command("check", "empty.md", "--output", ".").stderr
