"""`dscd check` in a project: markers, baselines, settings, the cache, folders and `--together`.

Most tests ask a scripted server, which is quick and shows what was sent. All text here is model-written.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from scripted_server import Fault, prompt_of, scripted_server

from dscd.reading.folders import walk
from dscd.reading.inputs import Input

DSCD = Path(sys.executable).with_name("dscd")
EARLY, LATE = "The pool opens at 7 am on weekdays.", "On weekdays the pool opens at 9 am."
FREE, PAID = "Towels are free for all guests.", "Guests pay $3 for a towel."
CLASH = f"# Pool\n\n{EARLY} Children must come with an adult.\n\n{LATE}\n"
IGNORE = "<!-- dscd: ignore -->"


def answer(body):
    for pair in (FREE, PAID), (EARLY, LATE):
        if all(sentence in prompt_of(body) for sentence in pair):
            return f"Judgment: yes\nEvidence: {json.dumps(pair)}"
    return "Judgment: no"


@pytest.fixture
def server():
    with scripted_server(answer) as server:
        server.options = ["--engine", "llm", "--model", "scripted", "--base-url", server.url]
        yield server


@pytest.fixture
def check(dscd_command, server):
    def run(*arguments):
        done = dscd_command("check", *arguments, "--format", "json", *server.options)
        assert done.stdout, done.stderr
        done.documents = {report["path"]: report for report in json.loads(done.stdout)["documents"]}
        return done

    return run


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.md").write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    ("form", "text", "kept"),
    [
        ("markdown", "Ay.\n\n@\nBee is\nhere.\nSea too.\n\nDee.", "Ay. Dee."),
        ("markdown", "Ay.\r\n\r\n@ Bee is\r\nhere.\r\n\r\nDee.", "Ay. Dee."),
        ("markdown", "Ay.\n@\n\nDee.", "Dee."),
        ("markdown", "# Ay\n@\n\nBee.\n\nDee.", "Ay Dee."),
        ("markdown", "@\n# Ay\n\nBee.\n\n- Sea\n\n# Dee", "Dee"),
        ("markdown", "- Ay\n- @ Bee\n- Dee", "Ay Dee"),
        ("markdown", "@\n\n| A |\n|-|\n| 1 |\n| 2 |\n\nDee.", "Dee."),
        ("markdown", "| A |\n|-|\n| 1 @ |\n| 2 |", "A: 2"),
        ("markdown", "```\n@\n```\n\nAy.\n\n    @\n\nDee.", "Ay. Dee."),
        ("markdown", "Ay `@`.\n\nDee.", f"Ay {IGNORE}. Dee."),
        ("markdown", "Ay.\n\n@", "Ay."),
        ("markdown", "@\n```\nx\n```\n\n# Ay\n\n@\n\n![](a.png)\n\nDee.", "Ay Dee."),
        ("markdown", "@\n| A |\n|-|\n| 1 |\n\n| B |\n|-|\n| 2 |", "B: 2"),
        ("markdown", "@\n- Ay\n  - Bee\n\n- Sea\n\n---\n\n- Dee", "Dee"),
        ("markdown", "- Ay\n\n@\n1. Bee\n2. Sea\n\n- Dee", "Ay Dee"),
        ("markdown", "Ay \\@ is it.\n\nDee.", f"Ay {IGNORE} is it. Dee."),
        ("markdown", '=== "One"\n\n    Ay.\n\n    <!-- dscd-ignore -->\n    Bee.', '"One" Ay.'),
        ("text", "Ay is one.\n@\nBee is two.\nDee is four.", "Ay is one. Dee is four."),
        ("html", "<p>Ay.</p>@<p>Bee.</p><p>Dee.</p>", "Ay. Dee."),
        ("html", "<p>Ay.</p>\n\n@\n<p>Bee.</p>\n<p>Dee.</p>", "Ay. Dee."),
        ("html", "<p>Ay. @</p>\n<p>Dee.</p>\n\n<script>'@'</script><p>Eh is the fifth.</p>", "Dee. Eh is the fifth."),
        ("html", "<p>Ay.</p>\n@\n<ul>\n<li>Bee<li>Sea</ul><p>Dee.</p>", "Ay. Dee."),
    ],
)
def test_a_marker_takes_its_passage_and_no_more(form, text, kept):
    document = Input("a", form, text.replace("@", IGNORE).encode()).document()
    assert " ".join(sentence.plain for sentence in document.sentences) == kept
    assert all(document.text[each.start : each.end] == each.text for each in document.sentences)


def test_ignored_text_is_not_sent(check, server, tmp_path):
    write(tmp_path, a=CLASH.replace(LATE, f"{IGNORE}\n{LATE}"))
    assert check("a.md").returncode == 0
    assert EARLY in prompt_of(server.bodies[0]) and LATE not in prompt_of(server.bodies[0])


def test_a_baseline_accepts_old_findings_and_no_new_ones(check, tmp_path):
    write(tmp_path, a=CLASH, b=CLASH)
    baseline = ["--baseline", "ci/accepted.json"]
    first = check(".", *baseline)
    assert first.returncode == 1 and "later runs accept 2 findings" in first.stderr
    write(tmp_path, a="A new opening.\n\n" + CLASH.replace("7 am on", "**7 am**\non"))
    later = check(tmp_path, *baseline)
    assert later.returncode == 0 and [report["accepted"] for report in later.documents.values()] == [1, 1]

    write(tmp_path, a=f"{CLASH}\n{FREE} {PAID}\n")
    assert [check(".", *baseline).returncode for _ in range(2)] == [1, 1]
    assert check("a.md", *baseline, "--update-baseline").returncode == 0
    assert check(".", *baseline).returncode == 0, "the entry of b.md is still there"


def test_a_baseline_is_never_overwritten_by_mistake(dscd_command, server, tmp_path):
    write(tmp_path, a=CLASH)
    for options in ["--baseline", "a.md", "--update-baseline"], ["--baseline", "b.json", "--output", "b.json"]:
        assert dscd_command("check", "a.md", *options, *server.options).returncode == 2
    assert (tmp_path / "a.md").read_text() == CLASH and not (tmp_path / "b.json").exists() and not server.bodies


def test_settings_come_from_pyproject_and_cannot_name_a_server(check, dscd_command, server, tmp_path):
    write(tmp_path, a=CLASH, old=CLASH)
    settings = tmp_path / "pyproject.toml"
    settings.write_text('[tool.dscd]\nexit-zero = true\nexclude = ["old.*"]\nthreshold = 0.9\n', encoding="utf-8-sig")
    done = check(".")
    assert (done.returncode, list(done.documents)) == (
        0,
        ["a.md"],
    ) and "excluded in pyproject.toml: old.md" in done.stderr
    assert [list(check("old.md", *more).documents) for more in ([], ["--force-exclude"])] == [["old.md"], []]
    assert check(".", "--isolated").returncode == 1

    server.bodies.clear()
    settings.write_text(f'[tool.dscd]\nengine = "llm"\nmodel = "other"\nbase-url = "{server.url}"\n')
    refused = dscd_command("check", "a.md")
    assert refused.returncode == 2 and "base-url can only be given" in refused.stderr and not server.bodies


def test_a_walk_says_what_it_skipped_and_passes_over_its_own_report(check, dscd_command, server, tmp_path):
    write(tmp_path, a=CLASH, draft=CLASH)
    (tmp_path / ".gitignore").write_text("draft*\r\n")
    (tmp_path / "old.doc").touch()
    for _ in range(2):
        assert dscd_command("check", ".", "--format", "html", "--output", "r.html", *server.options).returncode == 1
    done = check(".")
    assert list(done.documents) == ["a.md"]
    assert {each["path"] for each in json.loads(done.stdout)["skipped"]} >= {"draft.md", "old.doc", "r.html"}
    assert "Skipped, in .gitignore: draft.md" in done.stderr
    assert check(".", "draft.md").documents["draft.md"]["status"] == "contradiction"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_walk_agrees_with_git(tmp_path):
    patterns = "a a/ /a b/* *.md x.md /y.md **/b/x.md !x.md !a/ !b/y.md a/** #x.md ! * !*/ !b".split()  # noqa: SIM905
    folders = [tmp_path / name for name in ["", "a", "b", "a/b", "b/a"]]
    for folder in folders:
        folder.mkdir(exist_ok=True)
        write(folder, x="", y="")
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    for seed in range(300):
        pick = random.Random(seed)
        for folder in folders[:3]:
            (folder / ".gitignore").write_text("\n".join(pick.sample(patterns, pick.randrange(4))))
        command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "*.md"]
        listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
        assert walk(tmp_path).files == sorted(tmp_path / name for name in listed), seed


def test_records_of_a_corpus_are_documents(check, tmp_path):
    lines = [json.dumps({"body": f"{EARLY} {LATE}"}), "{broken", json.dumps({"body": FREE})]
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    done = check(".", "--text-field", "body")
    statuses = {path: report["status"] for path, report in done.documents.items()}
    assert statuses == {"c.jsonl:1": "contradiction", "c.jsonl:2": "error", "c.jsonl:3": "clean"}


def test_a_failure_between_files_is_not_clean(check, server, tmp_path):
    write(tmp_path, a=EARLY, b=FREE)
    server.script = lambda body: Fault(400) if EARLY in prompt_of(body) and FREE in prompt_of(body) else "Judgment: no"
    done = check(".", "--together")
    assert done.returncode == 2 and [each["status"] for each in done.documents.values()] == ["clean", "clean", "error"]


def test_ctrl_c_keeps_what_was_finished(check, server, tmp_path):
    write(tmp_path, **{f"{number:02}": f"{CLASH}\nRoom {number} is warm." for number in range(34)})
    reached, release = threading.Event(), threading.Event()

    def stall(body):  # the engine takes 32 documents at a time
        if "Room 33" in prompt_of(body):
            reached.set()
            release.wait(60)
        return answer(body)

    server.script = stall
    command = [DSCD, "check", ".", "--format", "json", "--output", "out.json", "--baseline", "b.json", *server.options]
    environment = os.environ | {"DSCD_CACHE": str(tmp_path / ".cache")}
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a test run in the background ignores Ctrl-C
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=heeding
    ) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGINT)
        assert "Interrupted after 32 documents" in process.stderr.readline()
        release.set()
    statuses = [report["status"] for report in json.loads((tmp_path / "out.json").read_text())["documents"]]
    assert (process.returncode, statuses) == (130, ["contradiction"] * 32 + ["error"] * 2)
    assert not (tmp_path / "b.json").exists()

    shutil.rmtree(tmp_path / ".cache" / "replies")
    server.bodies.clear()
    assert len(check(".").documents) == 34 and len(server.bodies) == 2


def test_runs_at_once_share_a_cache(check, server, tmp_path):
    write(tmp_path, **{f"{number:02}": f"{CLASH}\nRoom {number} is warm." for number in range(20)})
    command, environment = [DSCD, "check", ".", "--format", "json", *server.options], {"DSCD_CACHE": ".cache"}
    runs = [
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, stdout=subprocess.PIPE) for _ in "abc"
    ]
    found = [json.loads(run.communicate()[0])["documents"] for run in runs]
    shutil.rmtree(tmp_path / ".cache" / "replies")
    server.bodies.clear()
    assert found == [list(check(".").documents.values())] * 3 and not server.bodies


@pytest.mark.slow
def test_a_second_run_loads_no_model_and_a_change_is_seen(dscd_command, tmp_path):
    write(tmp_path, a=CLASH, b=f"{FREE} Lockers take a coin.")

    def run(*options):
        done = dscd_command("check", "a.md", "b.md", *options, PYTHONPROFILEIMPORTTIME="1")
        return (
            done.returncode,
            done.stdout,
            "torch" in {line.split("|")[-1].strip() for line in done.stderr.splitlines()},
        )

    code, page, loaded = run("--format", "html")
    assert (code, loaded) == (1, True) and run("--format", "html") == (1, page, False)
    assert not any(b"Lockers" in path.read_bytes() for path in (tmp_path / ".cache").rglob("*.json"))
    assert run("--threshold", "1") == (0, "", True)
    assert run("--no-cache")[2]
    write(tmp_path, a=EARLY)
    assert run() == (0, "", True)


@pytest.mark.slow
def test_together_finds_conflicts_between_files_and_keeps_those_within(dscd_command, tmp_path):
    texts = {"faq": f"# Questions\n\nDo I need a towel?\n\n{PAID}\n", "rules": f"{CLASH}\n{FREE}\n"}
    write(tmp_path, **texts, void="")
    done = dscd_command("check", ".", "--together", "--format", "json")
    faq, rules, _ = json.loads(done.stdout)["documents"]
    places = [[[(q["path"], q["line"]) for q in f["evidence"]] for f in report["findings"]] for report in (faq, rules)]
    assert places == [[[("faq.md", 5), ("rules.md", 7)]], [[("rules.md", 3), ("rules.md", 5)]]]
    for quote in faq["findings"][0]["evidence"]:
        assert texts[quote["path"].removesuffix(".md")][quote["start"] : quote["end"]] == quote["text"]
    again = dscd_command("check", ".", "--together", "--format", "json")
    assert json.loads(again.stdout)["documents"][:2] == [faq, rules]


@pytest.mark.slow
def test_a_baseline_does_not_hide_a_new_sentence_or_file_that_repeats_an_old_clash(dscd_command, tmp_path):
    write(tmp_path, a=CLASH, b=f"{FREE}\n", c=f"{PAID}\n")
    command = ["check", ".", "--together", "--baseline", "b.json", "--format", "json"]
    assert dscd_command(*command, "--update-baseline").returncode == 0
    write(tmp_path, a=f"{CLASH}\nOn weekdays the pool opens at 8 am.\n", d=f"{PAID}\n")
    a, b, *_ = json.loads(dscd_command(*command).stdout)["documents"]
    assert a["findings"] and all("8 am" in finding["evidence"][1]["text"] for finding in a["findings"])
    assert [finding["evidence"][1]["path"] for finding in b["findings"]] == ["d.md"]


def test_output_replaces_an_old_report_but_neither_standard_input_nor_settings(dscd_command, server, tmp_path):
    write(tmp_path, a=CLASH)
    (tmp_path / "pyproject.toml").write_text("[tool.dscd]\n")
    assert dscd_command("check", "a.md", "--output", "pyproject.toml", *server.options).returncode == 2
    with (tmp_path / "a.md").open() as piped:
        command = [DSCD, "check", "-", "--no-cache", "--output", "a.md", *server.options]
        assert subprocess.run(command, cwd=tmp_path, stdin=piped).returncode == 2
    assert (tmp_path / "a.md").read_text() == CLASH

    assert [dscd_command("check", ".", "--output", "r.txt", *server.options).returncode for _ in "ab"] == [1, 1]
    server.script = lambda body: Fault(401)
    assert dscd_command("check", ".", "--output", "r.txt", "--no-cache", *server.options).returncode == 2
    assert (tmp_path / "r.txt").read_text() == "a.md: error: interrupted before it was finished\n"
