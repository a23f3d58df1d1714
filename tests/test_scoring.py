"""`dscd evaluate` with a small engine, and the measures beside second implementations."""

import argparse
import hashlib
import json
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dscd
from dscd.app import evaluate
from dscd.core.errors import DscdError
from dscd.core.files import read_jsonl
from dscd.core.report import Finding, Report
from dscd.scoring import bertscore
from dscd.scoring.evidence import Matcher, contains, normalise
from dscd.scoring.metrics import auroc, classification, consistency

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)

OPEN, BREAD, CLOSED = "The shop is open on Sundays.", "Bread is baked before dawn.", "The shop is closed on Sundays."


class Obedient:
    "Does what a document's last word says."

    def __init__(self):
        self.seen = 0

    def check(self, documents):
        for document in documents:
            self.seen += 1
            first, second, third = document.sentences[:3]
            right, wrong = Finding(0.9, (first, third)), Finding(0.9, (first, second))
            order = document.text.split()[-1]
            if order == "fail.":
                yield Report(document.path, error="timed out")
            else:
                findings = {"find.": (right,), "stray.": (wrong,), "second.": (wrong, right), "pass.": ()}[order]
                yield Report(document.path, findings, 0.9 if findings else 0.1)

    def describe(self):
        return {"engine": "obedient"}


def record(order, **fields):
    return {"text": f"{OPEN} {BREAD} {CLOSED} Now you must {order}.", "evidence": CLOSED, "doc_type": "news"} | fields


DATA = {
    "pos": {
        "found": record("find", scope="global"),
        "found too": record("find", scope=["local"], doc_type="wiki"),
        "second": record("second", scope="global, intra"),
        "stray": record("stray", scope="local"),
        "missed": record("pass", scope="local"),
        "failed": record("fail", scope="local"),
    },
    "neg": {
        "quiet": record("pass"),
        "quiet too": record("pass", doc_type="wiki"),
        "alarm": record("stray"),
        "failed too": record("fail"),
    },
}


@pytest.fixture
def engine(monkeypatch):
    engine = Obedient()
    monkeypatch.setattr(evaluate, "engine_from", lambda args, **how: engine)
    return engine


@pytest.fixture
def command(tmp_path, capsys, engine):
    def run(*options, data=DATA):
        path = tmp_path / "tiny.json"
        path.write_text(json.dumps(data))
        parser = argparse.ArgumentParser()
        evaluate.add_arguments(parser)
        assert evaluate.run(parser.parse_args([str(path), "--match", "containment", *map(str, options)])) == 0
        return capsys.readouterr()

    return run


def values(measures, *names):
    return pytest.approx([measures[name]["value"] for name in names])


def test_the_figures_are_those_counted_by_hand(command):
    result = json.loads(command("--format", "json").out)
    overall, find = result["overall"], result["overall"]["judge_then_find"]
    assert overall["counts"] == {"contradictory": 6, "clean": 4, "errors": 2}
    assert values(overall["judgment"], "precision", "recall", "accuracy", "auroc") == [4 / 6, 4 / 6, 6 / 10, 11 / 24]
    assert values(find, "precision", "found", "f1", "accuracy") == [2 / 4, 2 / 6, 0.4, 4 / 10]
    assert values(find, "evidence_hit_rate", "false_alarms", "balanced_accuracy") == [2 / 4, 2 / 4, 5 / 12]
    assert values(overall["judge_then_find_uncapped"], "found", "evidence_hit_rate") == [3 / 6, 3 / 4]
    assert values(result["baselines"]["always_yes"]["judgment"], "f1") == [0.75]
    assert values(result["baselines"]["always_no"]["judge_then_find"], "accuracy", "balanced_accuracy") == [0.4, 0.5]
    assert values(result["breakdown"]["doc_type"]["wiki"]["judge_then_find"], "balanced_accuracy") == [1]
    by_scope = {
        name: group["judge_then_find"]["found"]["value"] for name, group in result["breakdown"]["scope"].items()
    }
    assert by_scope == {"global": 1 / 2, "intra": 0, "local": 1 / 4}


def test_the_text_shows_errors_and_the_rule(command):
    out, err = command()
    assert "2, each counted as a wrong answer" in out and "containment only" in out
    assert any(line.startswith("balanced accuracy  ") and "0.417 [" in line for line in out.splitlines())
    assert err.splitlines() == ["failed: timed out", "failed too: timed out"]


def test_names_in_the_data_cannot_drive_the_terminal(command):
    data = DATA | {"neg": {"\x1b[2J": record("fail", doc_type="\x1b[31mnews")}}
    for options in ([], ["--format", "json"]):
        out, err = command(*options, data=data)
        assert "31mnews" in out and "\x1b" not in out + err


def test_the_files_describe_the_run_and_agree_with_each_other(command, tmp_path):
    printed = json.loads(command("--format", "json", "--output", tmp_path / "run", "--seed", 3).out)
    saved = (tmp_path / "run/results.json").read_text()
    assert json.loads(saved) == printed and str(tmp_path) not in saved
    assert (printed["version"], printed["dscd"], printed["seed"]) == (1, dscd.__version__, 3)
    assert (printed["engine"], printed["evidence"]["rule"]) == ({"engine": "obedient"}, "containment")
    assert printed["data"]["sha256"] == hashlib.sha256((tmp_path / "tiny.json").read_bytes()).hexdigest()
    items = read_jsonl(tmp_path / "run/items.jsonl")
    assert [item["id"] for item in items] == [*DATA["pos"], *DATA["neg"]]
    right = [item["id"] for item in items if item["correct"]["judge_then_find"]]
    assert right == ["found", "found too", "quiet", "quiet too"]
    assert items[0]["report"]["findings"][0]["evidence"][1]["text"] == CLOSED


def test_earlier_results_are_kept_and_a_rerun_gives_the_same_bytes(command, engine, tmp_path):
    command("--output", tmp_path / "run")
    before = (tmp_path / "run/results.json").read_bytes()
    with pytest.raises(DscdError, match="--overwrite"):
        command("--output", tmp_path / "run", "--seed", 1)
    assert engine.seen == 10, "the second run must stop before any work"
    command("--output", tmp_path / "run", "--overwrite")
    assert (tmp_path / "run/results.json").read_bytes() == before


def test_an_engine_that_does_not_sample_is_really_run_again(command, engine, tmp_path):
    once = json.loads(command("--format", "json").out)
    thrice = json.loads(command("--format", "json", "--runs", 3, "--output", tmp_path / "run").out)
    assert (engine.seen, once["overall"]["judgment"]["consistency"]["value"], thrice["answers"]) == (40, None, None)
    assert values(thrice["overall"]["judge_then_find"], "f1", "consistency", "reliability") == [0.4, 1, 0.4]
    assert json.loads(command("--format", "json", "--rescore", tmp_path / "run").out) == thrice
    assert engine.seen == 40


def test_a_limit_takes_a_balanced_sample_and_says_so(command, engine):
    assert "3 contradictory and 3 clean documents, a sample of its 10" in command("--limit", 6).out
    assert engine.seen == 6


def test_one_kind_of_document_gives_only_the_figures_it_can(command):
    data = DATA | {"pos": {}}
    judgment = json.loads(command("--format", "json", data=data).out)["overall"]["judgment"]
    assert {name for name, figure in judgment.items() if figure["value"] is not None} == {"accuracy", "false_alarms"}
    assert "By scope" not in command(data=data).out


def test_a_run_in_which_everything_fails_has_no_results(command, tmp_path):
    with pytest.raises(DscdError, match="no document could be checked: timed out"):
        command("--output", tmp_path / "run", data={"pos": {"a": record("fail")}, "neg": {"b": record("fail")}})
    assert not (tmp_path / "run/results.json").exists()


def test_the_official_rule_loads_no_model_when_containment_settles_everything(command, monkeypatch):
    monkeypatch.setattr(bertscore, "token_vectors", lambda sentences: pytest.fail(f"encoded {sentences}"))
    data = DATA | {"pos": {name: DATA["pos"][name] for name in ("found", "missed", "failed")}}
    result = json.loads(command("--match", "bertscore", "--format", "json", data=data).out)
    assert result["evidence"]["model"] == "FacebookAI/roberta-large"


@seeded
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 4), st.integers(0, 3)), max_size=20))
def test_weighted_measures_equal_scikit_learns_on_repeated_documents(rows):
    from sklearn import metrics

    rows = [(True, True, 2, 1), (False, True, 2, 1), *rows]
    labels, correct, scores, weights = map(np.array, zip(*rows, strict=True))
    truth, said = labels.repeat(weights), (labels == correct).repeat(weights)
    ours = classification(labels, correct, weights)
    for name in ("precision", "recall", "f1", "accuracy", "balanced_accuracy"):
        assert ours[name] == pytest.approx(getattr(metrics, f"{name}_score")(truth, said)), name
    expected = metrics.roc_auc_score(truth, scores.repeat(weights))
    assert auroc(labels, scores, np.stack([weights, 2 * weights])) == pytest.approx([expected] * 2)


@seeded
@given(st.lists(st.tuples(st.tuples(*[st.booleans()] * 5), st.integers(1, 3)), min_size=1, max_size=10))
def test_consistency_equals_the_chance_that_two_of_five_runs_agree(documents):
    marks, weights = map(np.array, zip(*documents, strict=True))
    chances = [(right * (right - 1) + (5 - right) * (4 - right)) / 20 for right in marks.sum(axis=1)]
    assert consistency(marks.T, weights) == pytest.approx(np.average(chances, weights=weights))


texts = st.lists(st.sampled_from([OPEN, BREAD, CLOSED, CLOSED.upper(), CLOSED[:22], "No.", "", " \n"]), max_size=3)


@seeded
@given(st.lists(st.tuples(texts, texts), max_size=6))
def test_skipping_and_remembering_never_change_an_answer(questions):
    def overlap(quote, gold):  # like BERTScore, it is 1 for equal strings and 0 for an empty one
        return 0.0 if not (quote and gold) else 1.0 if quote[:9] == gold[:9] else 0.9

    def scorer(pairs):
        scored.extend(pairs)
        return [(0.0, overlap(*pair)) for pair in pairs]

    scored, matcher = [], Matcher(scorer=scorer)
    expected = [
        any(contains(q, g) or overlap(normalise(q), normalise(g)) > 0.98 for q in quotes for g in golds)
        for quotes, golds in questions
    ]
    assert matcher.hits(questions) == expected
    assert matcher.hits(questions[::-1]) == expected[::-1]
    assert len(scored) == len(set(scored))


@pytest.mark.slow
def test_bertscore_equals_the_reference_package():
    from bert_score.utils import bert_cos_score_idf, get_model, model2layers
    from transformers import AutoTokenizer

    gold = "the council approved the new bridge on monday after a long debate about its cost."
    quotes = [
        "the council approved the new bridge on monday, after a long debate about its cost.",
        "the council approved the new bridge on monday after a lengthy debate about its cost.",
        "after years of delay, work on the harbour wall will begin in the spring.",
        "señor núñez paid 1,200 € — “too much”.",
        "no.",
        "",
    ]
    ours = bertscore.bertscores([(quote, gold) for quote in quotes], batch_size=4)

    folder = str(bertscore.ROBERTA.file("tokenizer_config.json").parent)
    tokenizer = AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    tokenizer.build_inputs_with_special_tokens = lambda ids: [tokenizer.cls_token_id, *ids, tokenizer.sep_token_id]
    weights = defaultdict(lambda: 1.0, {tokenizer.cls_token_id: 0, tokenizer.sep_token_id: 0})
    model = get_model(folder, model2layers["roberta-large"])
    theirs = bert_cos_score_idf(model, [gold] * len(quotes), quotes, tokenizer, weights, device="cpu")
    np.testing.assert_allclose(ours, theirs[:, :2].numpy(), atol=1e-5)

    questions = [([quote.upper()], [gold]) for quote in quotes]
    assert Matcher().hits(questions) == [True, True, False, False, False, False]
    assert not any(Matcher("containment").hits(questions))
