"""Stages 02 to 04 with a language model in every role, against a scripted server and a tiny real perplexity model."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_server import Fault, Say, prompt_of, scripted_server
from tiny_models import save_tiny_model

from dscd.core.answer import parse_answer
from dscd.core.errors import DscdError
from dscd.core.files import read_jsonl, write_jsonl
from dscd.core.prompts import task_prompt
from dscd.reading.contradoc import read_contradoc
from dscd.stages import distill, synthesize, verify
from dscd.stages.catalog import find_stages
from dscd.stages.ledger import recipe
from dscd.stages.runner import checks, make_job
from dscd.training.funnel import Lost
from dscd.training.operations import OPERATIONS
from dscd.training.records import Draft

DEFAULTS = {key: value for stage in find_stages()[1:4] for key, value in stage.defaults.items()}
WHY = {"contradiction_type": "Temporal", "contradiction_reason": "Both cannot hold."}


def story(number):
    return [
        f"Bridge {number} is closed to all traffic.",
        f"Bridge {number} reopened in June.",
        f"Buses cross bridge {number} every day.",
        f"The town's mayor likes bridge {number}.",
    ]


def source(number, role, split):
    text = "  ".join(story(number)).replace("'", "’") + "\n"
    return {"version": 1, "id": f"d{number}", "text": text, "role": role, "split": split, "made_by": "model-written"}


def model(body):
    """Answers each prompt as a capable model would. Documents under 100 are the positives."""
    prompt = prompt_of(body)
    number = int(re.search(r"ridge (\d+)", prompt)[1])
    closed, reopened, buses, mayor = story(number)
    new = f"No bus has ever crossed bridge {number}."
    target = next((text for text in story(number) if f":\n{text}\n" in prompt), None)
    if "Pick five" in prompt:
        return json.dumps([buses, reopened, "A sentence that is not there."])
    if "insert_position_sentence" in prompt:
        place = {"insert_position_sentence": target, "next_sentence_after_insert": ""}
        fields = WHY | place | {"original_sentence": buses, "contradicted_sentence": f" {new} "}
        return f"```json\n{json.dumps(fields)}\n```"
    if '"modified_sentence"' in prompt:
        return repr(
            WHY | {"original_sentence": target, "modified_sentence": new, "other_contradictory_sentences": [buses]}
        )
    if "modified_sentence_order" in prompt:
        return json.dumps(
            WHY | {"original_sentence_order": [closed, buses], "modified_sentence_order": [buses, closed]}
        )
    if "sentencesA" in prompt:
        return json.dumps(WHY | {"sentencesA": closed, "sentencesB": reopened, "sentencesC": buses})
    if "The reason given" in prompt:
        return "Yes."
    answer = f"Judgment: yes\nEvidence: {json.dumps([buses])}" if number < 100 else "Judgment: no\nEvidence: []"
    return Say(answer, reasoning="[1] is about the bridge." if "cite its number" in prompt else None, model="big-0528")


@pytest.fixture(scope="module")
def fluency_model(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("fluency")))


@pytest.fixture
def server():
    with scripted_server(model) as server:
        yield server


@pytest.fixture
def run(tmp_path, monkeypatch, server, fluency_model):
    """Runs a stage in tmp_path, on 8 positives and 5 negatives."""
    monkeypatch.setenv("DSCD_CACHE", str(tmp_path / "cache"))
    splits = ["sft"] * 5 + ["rl", "rl", "test"]
    sources = [source(number, "positive", split) for number, split in enumerate(splits)]
    sources += [source(100 + number, "negative", split) for number, split in enumerate(splits[3:])]
    write_jsonl(tmp_path / "sources.jsonl", sources)
    roles = {
        key: value
        for role in ("editor", "verifier", "teacher")
        for key, value in [(role, "server"), (f"{role}_model", "big")]
    }
    parameters = DEFAULTS | roles | {"base_url": server.url, "perplexity_model": fluency_model, "theta": 100.0}

    def run_stages(*stages, **changes):
        return [stage(tmp_path, parameters | changes) for stage in stages][-1]

    return run_stages


ALL = (synthesize.synthesize, verify.verify, distill.distill)


def unless(marker, replies):
    """The model, except for the prompts that hold `marker` and are about a document in `replies`."""

    def script(body):
        number = int(re.search(r"ridge (\d+)", prompt_of(body))[1])
        return replies[number] if marker in prompt_of(body) and number in replies else model(body)

    return script


def test_from_sources_to_the_training_files(run, tmp_path, server):
    table = run(*ALL)["table"]
    assert {name: tuple(row.values()) for name, row in table.items()} == {
        "verified": (8, 5), "sft": (5, 2), "rl": (2, 2), "test": (1, 1), "sft_plus": (7, 4)
    }  # fmt: skip
    verified = read_jsonl(tmp_path / "verified.jsonl")
    assert {record["operation"] for record in verified} == {*OPERATIONS, None}
    for record in verified:
        assert record["text"] == " ".join(record["sentences"]) and "’" not in record["text"]
        assert len(record["evidence"]) == 2 * record["contradictory"] and set(record["evidence"]) <= set(
            record["sentences"]
        )
    sft, rl, plus = (read_jsonl(tmp_path / f"{name}.jsonl") for name in ("sft", "rl", "sft_plus"))
    assert {record["id"] for record in plus} == {record["id"] for record in sft + rl}
    assert not any("completion" in record for record in rl)
    for record in plus:
        answer = parse_answer(record["completion"])
        assert answer.strict and (answer.verdict, answer.reasoning) == (
            record["contradictory"],
            "[1] is about the bridge.",
        )
        assert record["prompt"] == task_prompt(record["sentences"], "trained")
        assert record["made_by"]["teacher"] == "llm: big-0528" and record["made_by"]["verifier"].startswith("llm: big")
        assert record["made_by"]["editor"] == ("llm: big" if record["contradictory"] else None)
    assert [example.id for example in read_contradoc(tmp_path / "test.json")] == ["d7", "d104"]
    lessons = [prompt_of(body) for body in server.bodies if "cite its number" in prompt_of(body)]
    assert len(lessons) == 11 and not any(WHY["contradiction_reason"] in prompt for prompt in lessons)


def test_a_local_fluency_model_is_named_without_its_path(run, tmp_path, fluency_model):
    run(*ALL)
    assert read_jsonl(tmp_path / "verified.jsonl")[0]["made_by"]["fluency"] == Path(fluency_model).name
    assert [path.name for path in tmp_path.glob("*.json*") if fluency_model in path.read_text(encoding="utf-8")] == []


def test_only_a_folder_that_a_stage_reads_makes_it_stale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"editor": "server", "editor_model": "big", "teacher": "local", "teacher_model": "mine"}
    job = make_job("smoke", None, None, None, given | {"perplexity_model": "fluent", "model": "base"})

    def stale_after(*names):
        before = [recipe(stage, job.parameters[stage.name], job.folder) for stage in job.stages]
        for name in names:
            write_jsonl(tmp_path / name / "config.json", [{}])
        after = [recipe(stage, job.parameters[stage.name], job.folder) for stage in job.stages]
        return [stage.name for stage, old, new in zip(job.stages, before, after, strict=True) if old != new]

    assert stale_after("local", "server", "big", "en", "nli", "sft", "full", "auto") == []
    assert [stale_after("fluent"), stale_after("mine")] == [["verify"], ["distill"]]
    assert stale_after("base") == ["sft", "grpo", "evaluate"]


def test_a_token_in_the_base_url_reaches_the_server_and_nothing_else(dscd_command, server, tmp_path):
    token = "tok123"
    server.script = lambda body: Fault(404, f"no route /{token}/v1/chat/completions")
    given = {"editor": "server", "editor_model": "big", "base_url": server.url.replace("/v1", f"/{token}/v1")}
    command = ["pipeline", "--to", "synthesize", *(word for pair in given.items() for word in ("-p", *pair))]
    done = [dscd_command(*command, "--dry-run"), dscd_command(*command)]
    server.script = lambda body: "[]"
    done += [dscd_command(*command), dscd_command(*command)]
    assert [each.returncode for each in done] == [0, 2, 0, 0], done
    assert "HTTP 404" in done[1].stderr and done[3].stderr.count("up to date") == 2
    assert set(server.paths) == {f"/{token}/v1/chat/completions"}
    assert not any(token in each.stdout + each.stderr for each in done)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "given",
    [
        {"base_url": "http://me:sk-123@localhost/v1"},
        {"base_url": "http://localhost/v1?key=sk-123"},
        {"base_url": "localhost/sk-123/v1"},
        {"key_variable": "sk-123"},
    ],
)
def test_a_key_in_a_parameter_is_refused_unrepeated_though_no_role_uses_a_server(given):
    with pytest.raises(DscdError) as refusal:
        make_job("smoke", None, None, None, given)
    assert "sk-123" not in str(refusal.value)


def test_bad_edits_are_counted_by_reason(run, server, tmp_path):
    closed, reopened, buses, _ = story(3)
    fields = WHY | {"sentencesA": closed, "sentencesB": reopened, "sentencesC": buses}
    bad = {0: "I cannot do that.", 1: Say('{"sentencesA": "Bri', finish="length"), 2: json.dumps(fields)}
    server.script = unless(
        "sentencesA", bad | {3: json.dumps(fields | {"contradiction_reason": 7}), 4: '{"sentencesB": ""}'}
    )
    funnel = run(synthesize.synthesize, operations="delete")["funnel"]
    reasons = [
        "reply is not JSON",
        "reply cut off",
        "a quote is not in the document",
        "a field is missing or malformed",
    ]
    assert funnel["replies: delete"]["lost"] == dict.fromkeys([*reasons, "the model found no edit"], 1)
    assert funnel["positives"] == {"in": 8, "kept": 3, "lost": {"no usable reply": 5}}
    assert len(read_jsonl(tmp_path / "synthesized.jsonl")) == 3 + 5


def test_a_document_too_long_for_the_model_is_not_sent(run, server):
    assert run(synthesize.synthesize, operations="swap", context_tokens=300)["funnel"]["replies: swap"]["lost"] == {
        "too long for the model": 8
    }
    assert server.bodies == []


def test_the_verifier_drops_both_kinds_and_a_later_candidate_takes_over(run, server, tmp_path):
    run(synthesize.synthesize, operations="insert")
    others = unless("Document", {1: "No", 2: "Hard to say.", 100: 'Judgment: yes\nEvidence: ["x"]', 101: "Hmm."})
    server.script = lambda body: "no" if "bridge 0 every day. No bus" in prompt_of(body) else others(body)
    funnel = run(verify.verify)["funnel"]
    unreadable = {"verifier's reply is unreadable": 1}
    assert funnel["positives"]["lost"] == {"verifier sees no contradiction": 1} | unreadable
    assert funnel["negatives"]["lost"] == {"verifier sees a contradiction": 1} | unreadable
    assert funnel["edits tried"]["in"] == 8 + 3
    assert [record["candidate"] for record in read_jsonl(tmp_path / "verified.jsonl")[:2]] == [2, 1]


def test_theta_divides_the_edits_by_their_measured_ratio(run, server, tmp_path):
    ratios = run(synthesize.synthesize, verify.verify, candidates=1, operations="insert")["perplexity"]["ratios"]
    theta = sum(sorted(ratios)[2:4]) / 2
    assert run(verify.verify, theta=theta)["funnel"]["positives"] == {
        "in": 8,
        "kept": 3,
        "lost": {"perplexity rose": 5},
    }
    assert all(record.get("perplexity_ratio", 0) <= theta for record in read_jsonl(tmp_path / "verified.jsonl"))


def test_a_lost_trace_is_replaced_and_the_teacher_is_not_asked_for_more(run, server):
    run(synthesize.synthesize, verify.verify)
    asked = []

    def wrong_at_first(body):
        asked.append(body)
        return "[1] is fine.\nJudgment: no" if len(asked) == 1 else model(body)

    server.script = wrong_at_first
    counts = run(distill.distill, sft_positives=2, sft_negatives=0, rl_positives=0, rl_negatives=0)
    assert counts["funnel"] == {"sft traces of positives": {"in": 3, "kept": 2, "lost": {"wrong verdict": 1}}}
    assert len(asked) == 3 and counts["table"]["sft"] == {"positives": 2, "negatives": 0}


@pytest.mark.parametrize("fault, message", [(Fault(402), "out of credit"), (Fault(400), "requests failed")])
def test_an_interrupted_stage_writes_nothing_and_resumes_without_paying_twice(run, server, tmp_path, fault, message):
    server.script = unless("sentencesA", {5: fault})
    with pytest.raises(DscdError, match=message):
        run(synthesize.synthesize, operations="delete", concurrency=1)
    assert not (tmp_path / "synthesized.jsonl").exists()
    server.script = model
    run(synthesize.synthesize, operations="delete")
    assert len(server.bodies) == 8 + 1
    assert [record["id"] for record in read_jsonl(tmp_path / "synthesized.jsonl")][:8] == [f"d{n}" for n in range(8)]


def test_a_rerun_asks_and_scores_nothing_and_keeps_the_audit_marks(run, server, tmp_path, monkeypatch):
    run(*ALL)
    [sheet] = tmp_path.glob("audit-*.txt")
    marked = re.sub(r"(?m)^(MARK \w+:) $", r"\1 yes", sheet.read_text(), count=4).replace(": yes", ": no", 1)
    sheet.write_text(marked)
    files = {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    server.bodies.clear()
    monkeypatch.setattr(verify.Perplexity, "__call__", lambda *_: pytest.fail("a text was scored twice"))
    run(*ALL)
    assert server.bodies == [] and files == {path: path.read_bytes() for path in files}
    assert run(verify.verify)["audit"] == {"sheet": sheet.name, "sampled": 10, "marked": 4, "pass_rate": 0.75}
    assert run(verify.verify, audit_size=13)["audit"]["marked"] == 4
    assert sheet.read_text() == marked


def test_a_users_prompt_replaces_ours(run, server, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "delete.txt").write_text("Give me sentencesA for $article")
    run(synthesize.synthesize, operations="delete", prompts=str(tmp_path / "mine"))
    assert len(server.bodies) == 8 and all(prompt_of(body).startswith("Give me") for body in server.bodies)


@pytest.fixture
def failures(tmp_path):
    "The failed checks of the three stages, with a fluency model that needs no hub."
    for name in "config.json", "model.safetensors":
        (tmp_path / name).touch()

    def run(profile, **given):
        job = make_job(profile, None, "synthesize", "distill", {"perplexity_model": str(tmp_path)} | given)
        return [check.text for stage in job.stages for check in checks(job, stage) if not check.ok]

    return run


@pytest.mark.parametrize("given", [{"perplexity_model": "./gone"}, {"teacher": "local", "teacher_model": "./gone"}])
def test_a_missing_local_model_is_found_before_any_edit_is_paid_for(failures, given):
    [complaint] = failures("smoke", **given)
    assert complaint.startswith("./gone is not a folder with a model")


def test_preflight_names_what_is_missing_and_sends_nothing(failures, server, monkeypatch):
    monkeypatch.delenv("DSCD_API_KEY", raising=False)
    assert failures("smoke") == failures("laptop") == []
    roles = ("editor", "verifier", "teacher")
    assert failures("paper") == [f"{role} = server needs -p {role}_model NAME and -p base_url URL" for role in roles]
    models = {f"{role}_model": "big" for role in roles}
    assert failures("paper", base_url=server.url, **models) == []
    secure = server.url.replace("http:", "https:")
    assert [text[:23] for text in failures("paper", base_url=secure, **models)] == ["DSCD_API_KEY is not set"] * 3
    monkeypatch.setenv("DSCD_API_KEY", "a-key")
    assert failures("paper", base_url=secure, **models) == [] and server.bodies == []


DRAFT = Draft.of(" ".join(story(1)))
QUOTES = st.sampled_from([*story(1), "A new sentence is here.", "Two. Sentences here.", ""])
VALUES = QUOTES | st.lists(QUOTES, max_size=3) | st.sampled_from([None, 3, {}, [[]]])
FIELDS = """original_sentence contradicted_sentence insert_position_sentence next_sentence_after_insert
modified_sentence original_sentence_order modified_sentence_order sentencesA sentencesB sentencesC
other_contradictory_sentences"""


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from(list(OPERATIONS)), st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, max_size=2))
def test_any_reply_gives_a_sound_edit_or_a_counted_loss(operation, changes):
    closed, reopened, buses, _ = story(1)
    reply = dict(
        zip(
            FIELDS.split(),
            [
                reopened,
                "It is new.",
                closed,
                "",
                "It is new.",
                [closed, buses],
                [buses, closed],
                closed,
                reopened,
                buses,
                [buses],
            ],
            strict=True,
        )
    )
    try:
        edit = OPERATIONS[operation](WHY | reply | changes, DRAFT).fields()
    except Lost:
        assert changes
        return
    assert edit["text"] != DRAFT.text and edit["text"] == " ".join(edit["sentences"])
    assert len(edit["evidence"]) >= 2 and set(edit["evidence"]) <= set(edit["sentences"])
    assert len(edit["sentences"]) == 4 + {"insert": 1, "delete": -1}.get(operation, 0)
