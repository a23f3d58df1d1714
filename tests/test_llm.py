"""`dscd check` and `dscd evaluate` with `--engine llm`, as a user runs them. All text here is model-written."""

import hashlib
import json
from collections import Counter

import pytest
from scripted_server import Fault, Say, prompt_of, scripted_server

import dscd
from dscd.core.answer import format_answer
from dscd.core.files import read_jsonl

EARLY, TOWELS, LATE = "The pool opens at 7 am on weekdays.", "Towels are free.", "On weekdays the pool opens at 9 am."
CLASH = f"# Pool\n\nThe pool opens at **7 am**\non weekdays. {TOWELS}\n\n{LATE}\n"
YES, NO = f"Judgment: yes\nEvidence: {json.dumps([EARLY, LATE])}", "Judgment: no\nEvidence: []"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def server():
    with scripted_server(lambda body: YES if LATE in prompt_of(body) else NO) as server:
        yield server


@pytest.fixture
def llm(server):
    return ["--engine", "llm", "--model", "scripted", "--base-url", server.url]


@pytest.fixture
def check(dscd_command, llm):
    def run(*options, text=CLASH):
        done = dscd_command("check", "-", "--format", "json", *llm, *options, stdin=text)
        return done.returncode, json.loads(done.stdout)["documents"][0]

    return run


def test_quotes_become_spans_and_a_check_is_repeatable(check, server):
    server.script = lambda body: Say(f"**Judgment:** Yes\n**Evidence:**\n```\n{[LATE, EARLY]}\n```", "[2] fights [4].")
    code, report = check()
    [finding] = report["findings"]
    assert (code, report["score"], report["reasoning"]) == (1, 1, "[2] fights [4].")
    assert [quote["line"] for quote in finding["evidence"]] == [3, 6]
    assert all(CLASH[quote["start"] : quote["end"]] == quote["text"] for quote in finding["evidence"])
    [body] = server.bodies
    assert f"[1] Pool [2] {EARLY} [3] {TOWELS} [4] {LATE}" in prompt_of(body) and body["temperature"] == 0

    assert check() == (code, report) and len(server.bodies) == 1, "the second check is answered from the cache"
    assert check("--no-cache") == (code, report) and server.bodies == [body, body]


def test_an_answer_that_says_nothing_usable_is_never_clean(dscd_command, llm, server, tmp_path):
    cases = {
        "empty": (Say(""), "empty"),
        "cut": (Say(NO, finish="length"), "cut off"),
        "thinking": (Say("<think>So far, Judgment: no"), "no readable verdict"),
        "chatty": (Say("What a nice \x1b[2Jpool!"), "no readable verdict"),
        "invented": (Say('Judgment: yes\nEvidence: ["Dogs may swim on Mondays."]'), "quotes nothing"),
        "refused": (Fault(400, "not today"), "not today"),
        "fine": (Say(NO), None),
    }
    for name in cases:
        (tmp_path / f"{name}.txt").write_text(f"The code word is {name}.")
    server.script = lambda body: next(say for name, (say, _) in cases.items() if f"is {name}." in prompt_of(body))
    done = dscd_command("check", *(f"{name}.txt" for name in cases), "--format", "json", "--exit-zero", *llm)
    assert done.returncode == 2 and "\x1b" not in done.stderr
    for report, (_, cause) in zip(json.loads(done.stdout)["documents"], cases.values(), strict=True):
        assert (report["status"] == "error" and cause in report["error"]) if cause else report["status"] == "clean"


def test_votes_are_sampled_apart_and_their_agreement_is_the_score(check, server):
    replies = [YES, NO, YES, "Hm.", YES]
    server.script = lambda body: replies.pop()
    code, report = check("--votes", 5, "--max-tokens", 99)
    assert (code, report["score"], report["findings"][0]["score"]) == (1, 0.6, 0.6)
    assert len({body["seed"] for body in server.bodies}) == 5
    assert {(body["temperature"], body["max_tokens"]) for body in server.bodies} == {(0.7, 99)}


def test_a_second_look_drops_one_finding_and_explains_the_other(check, server):
    def script(body):
        if "points to:" not in prompt_of(body):
            return f"Judgment: yes\nEvidence: {json.dumps(['Pool', TOWELS, EARLY, LATE])}"
        return "Two opening times.\nJudgment: yes" if f"points to:\n[2] {EARLY}" in prompt_of(body) else "Judgment: no"

    server.script = script
    code, report = check("--verify")
    assert (code, len(server.bodies)) == (1, 3)
    [finding] = report["findings"]
    assert finding["type"] == "numeric" and finding["explanation"].endswith(". Two opening times.")


def test_a_long_document_is_read_whole_and_its_ends_meet(check, server):
    rooms = [f"Room {number} has a view of the garden." for number in range(100, 220)]
    server.script = lambda body: YES if EARLY in prompt_of(body) and LATE in prompt_of(body) else NO
    code, report = check("--context", 1200, text="\n\n".join([EARLY, *rooms, LATE]))
    assert code == 1 and [quote["text"] for quote in report["findings"][0]["evidence"]] == [EARLY, LATE]
    prompts = [prompt_of(body) for body in server.bodies]
    assert len(prompts) > 2 and all(any(room in prompt for prompt in prompts) for room in rooms)
    assert all(body["max_tokens"] > 400 for body in server.bodies), "each part leaves room for an answer"


def test_a_users_prompt_replaces_ours(check, server, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/zero-shot.txt").write_text("¿Se contradice? $article\n", encoding="utf-8-sig")
    assert check("--strategy", "zero-shot", "--prompts", "mine", text="Cuesta $5.")[0] == 0
    assert [prompt_of(body) for body in server.bodies] == ["¿Se contradice? [1] Cuesta $5."]


def test_the_python_interface_takes_the_same_options(server):
    report = dscd.check(CLASH, engine="llm", model="scripted", base_url=server.url, cache=False, strategy="trained")
    assert [sentence.plain for sentence in report.findings[0].evidence] == [EARLY, LATE]
    assert [trace.text for trace in report.traces] == [YES]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--engine llm", "give --model"),
        ("--model m --base-url URL", "--base-url applies only to --engine llm"),
        ("--engine llm --model m --base-url URL --threshold 0.5", "--threshold applies only to --engine nli"),
        ("--engine llm --model m --base-url URL --votes 0", "--votes must be 1 or more"),
        ("--engine llm --model m --base-url URL --prompts gone", "gone: not a folder"),
    ],
)
def test_a_wrong_option_is_one_line_and_nothing_is_sent(dscd_command, server, options, complaint):
    done = dscd_command("check", "-", *options.replace("URL", server.url).split(), stdin=CLASH)
    assert (done.returncode, done.stdout, done.stderr.count("\n"), server.bodies) == (2, "", 1, [])
    assert complaint in done.stderr


@pytest.fixture
def dataset(tmp_path):
    pos = {name: {"text": f"{EARLY} Call it {name}. {LATE}", "evidence": LATE} for name in ("steady", "shaky")}
    neg = {name: {"text": f"{EARLY} Call it {name}. {TOWELS}"} for name in ("quiet", "noisy")}
    (tmp_path / "tiny.json").write_text(json.dumps({"pos": pos, "neg": neg}))
    return ["tiny.json", "--match", "containment"]


def test_evaluate_gives_the_figures_counted_by_hand_and_rescores_them(dscd_command, llm, server, dataset, tmp_path):
    found = format_answer("[1] has the pool open early. [2][3]", True, [EARLY, LATE])
    invented = 'Judgment: yes\nEvidence: ["Dogs may swim on Mondays."]'
    replies = {"steady": [found] * 3, "shaky": [YES, invented, NO], "quiet": [NO] * 3, "noisy": [NO, invented, "Hm."]}
    waiting = {name: iter(own) for name, own in replies.items()}
    server.script = lambda body: next(next(own) for name, own in waiting.items() if name in prompt_of(body))
    done = dscd_command("evaluate", *dataset, *llm, "--runs", 3, "--seed", 7, "--concurrency", 1, "--output", "run")
    assert done.returncode == 0 and done.stderr == "noisy: the model's answer has no readable verdict: 'Hm.'\n"
    assert all(row in done.stdout for row in ("consistency", "reliability", "strict coverage", "unreadable"))
    assert {(body["temperature"], body["top_p"], body["max_tokens"]) for body in server.bodies} == {(0.7, 0.9, 4096)}

    saved = (tmp_path / "run/results.json").read_text()
    result, items = json.loads(saved), read_jsonl(tmp_path / "run/items.jsonl")
    every = [reply for own in replies.values() for reply in own]
    judgment, find, answers = result["overall"]["judgment"], result["overall"]["judge_then_find"], result["answers"]
    for table, name, expected in [
        (judgment, "accuracy", (4 + 3 + 2) / 12),
        (judgment, "f1", (1 + 4 / 5 + 1 / 2) / 3),
        (judgment, "consistency", (1 + 1 / 3 + 1 + 1 / 3) / 4),
        (find, "f1", (1 + 1 / 2 + 1 / 2) / 3),
        (find, "evidence_hit_rate", (1 + 1 / 2 + 1) / 3),
        (find, "reliability", 2 / 3 * 2 / 3),
        (answers, "coverage", 3 / 12),
        (answers, "strict_coverage", 1 / 12),
        (answers, "unreadable", 1 / 12),
        (answers, "well_formed", 3 / 12),
        (answers, "tokens", sum(len(reply.split()) for reply in every) / 12),
    ]:
        assert table[name]["value"] == pytest.approx(expected), name
    assert answers["lengths"] == Counter(str(len(reply.split())) for reply in every)
    assert (result["runs"], result["overall"]["counts"]["errors"], result["engine"]["sampling"]["seed"]) == (3, 1, 7)
    assert result["data"]["sha256"] == hashlib.sha256((tmp_path / "tiny.json").read_bytes()).hexdigest()
    assert "pool" not in saved and str(tmp_path) not in saved
    assert [item["answers"][0]["raw"]["text"] for item in items] == every
    assert [item["answers"][0]["raw"]["seed"] for item in items] == [body["seed"] for body in server.bodies]
    assert [item["answers"][0]["parsed"]["verdict"] for item in items[-3:]] == [False, True, None]

    again = dscd_command("evaluate", "tiny.json", "--rescore", "run", "--output", "again", DSCD_CACHE="empty")
    assert (again.returncode, again.stdout, len(server.bodies)) == (0, done.stdout, 12)
    for name in ("results.json", "items.jsonl"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "run" / name).read_bytes()

    lines = tmp_path / "run/items.jsonl"
    lines.write_text(lines.read_text().replace('"text": "Hm."', '"text": "Judgment: no"'))
    reread = json.loads(dscd_command("evaluate", "tiny.json", "--rescore", "run", "--format", "json").stdout)
    assert reread["overall"]["judgment"]["accuracy"]["value"] == pytest.approx(10 / 12), "the raw text is what counts"

    (tmp_path / "tiny.json").write_text(json.dumps({"pos": {}, "neg": {"quiet": {"text": TOWELS}}}))
    other = dscd_command("evaluate", "tiny.json", "--rescore", "run")
    assert other.returncode == 2 and "not the file that run was measured on" in other.stderr


def test_votes_and_second_looks_survive_rescoring(dscd_command, llm, server, dataset):
    server.script = lambda body: NO if "points to:" in prompt_of(body) and "shaky" in prompt_of(body) else YES
    done = dscd_command("evaluate", *dataset, *llm, "--votes", 3, "--verify", "--output", "run", "--format", "json")
    result = json.loads(done.stdout)
    assert (result["overall"]["judgment"]["recall"]["value"], result["answers"]["count"]) == (0.5, 12)
    assert dscd_command("evaluate", "tiny.json", "--rescore", "run", "--format", "json").stdout == done.stdout


def test_a_model_that_is_never_readable_is_measured_and_never_right(dscd_command, llm, server, dataset):
    server.script = lambda body: "Pools are nice."
    result = json.loads(dscd_command("evaluate", *dataset, *llm, "--format", "json").stdout)
    assert (result["answers"]["unreadable"]["value"], result["overall"]["judgment"]["accuracy"]["value"]) == (1, 0)


def test_an_empty_account_stops_the_evaluation_and_a_rerun_pays_for_the_rest(
    dscd_command, llm, server, dataset, tmp_path
):
    command = ["evaluate", *dataset, *llm, "--runs", 2, "--concurrency", 1, "--output", "run"]
    server.script = lambda body: NO if len(server.bodies) <= 5 else Fault(402)
    stopped = dscd_command(*command)
    assert (stopped.returncode, stopped.stdout) == (2, "") and "out of credit" in stopped.stderr
    assert not (tmp_path / "run/results.json").exists()
    server.script, before = lambda body: NO, len(server.bodies)
    assert dscd_command(*command).returncode == 0 and len(server.bodies) - before == 8 - 5


@pytest.mark.slow
def test_a_real_local_model_is_evaluated(dscd_command, dataset, tmp_path):
    options = ["--engine", "llm", "--model", SMALL, "--strategy", "trained", "--max-tokens", 6, "--runs", 2]
    done = dscd_command("evaluate", *dataset, *options, "--limit", 2, "--output", "run", "--format", "json")
    assert done.returncode == 0, done.stderr
    result, items = json.loads(done.stdout), read_jsonl(tmp_path / "run/items.jsonl")
    assert len(result["engine"]["model"]["revision"]) == 40 and result["answers"]["count"] == 4
    raws = [item["answers"][0]["raw"] for item in items]
    assert all(0 < raw["tokens"] <= 6 < raw["prompt_tokens"] for raw in raws)
    cut = [item for item, raw in zip(items, raws, strict=True) if raw["cut_off"]]
    assert cut and all(item["report"]["status"] == "error" and not any(item["correct"].values()) for item in cut)
