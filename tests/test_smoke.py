"""All eight stages of the smoke profile, with real models, and then the detector that they trained."""

import json

import pytest

from dscd.core.answer import parse_answer
from dscd.core.files import read_jsonl
from dscd.reading.contradoc import read_contradoc
from dscd.stages.curves import PANELS, read_logs
from dscd.stages.scores import read_scores, trained

pytestmark = pytest.mark.slow


def check_training_data(folder):
    table = json.loads((folder / "distill_counts.json").read_text())["table"]
    assert all(count >= 2 for row in table.values() for count in row.values()), table
    sft, rl = (read_jsonl(folder / f"{name}.jsonl") for name in ("sft", "rl"))
    assert all(parse_answer(record["completion"]).strict for record in sft)
    ids = [record["id"] for record in sft + rl] + [example.id for example in read_contradoc(folder / "test.json")]
    assert len(ids) == len(set(ids))
    for record in read_jsonl(folder / "verified.jsonl"):
        assert record["made_by"]["verifier"] == (None if record["split"] == "test" else "nli scorer")
        assert not record["contradictory"] or record["perplexity_ratio"] <= 1.01


def check_results(folder):
    scores = read_scores(folder)
    assert list(scores.results) == ["zero-shot", "cot", "sft", "grpo_full", "nli"]
    *language_models, nli = scores.results.values()
    assert [len(each["engine"]["model"]["adapter_hashes"]) for each in language_models] == [0, 0, 1, 2]
    answers = len(read_contradoc(folder / "test.json")) * 2
    assert all(each["answers"]["count"] == answers and each["answers"]["tokens"]["value"] for each in language_models)
    assert nli["overall"]["counts"]["errors"] == 0
    logs = read_logs(folder)
    assert set(PANELS["sft"]) <= set(logs["sft"][-1]) and set(PANELS["grpo"]) <= set(logs["grpo_full"][-1])
    for name in ("figure1", "figure3", "figure4", "coverage", "sft_curves", "grpo_curves"):
        assert (folder / "figures" / f"{name}.png").read_bytes()[1:4] == b"PNG"
    page = (folder / "figures/README.md").read_text(encoding="utf-8")
    assert "| SmolLM2-135M-Instruct | GRPO (all three) |" in page and "### NLI engine" in page


def test_the_smoke_profile_trains_evaluates_and_draws_a_detector(dscd_command, tmp_path):
    done = dscd_command("pipeline")
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "outputs" / "smoke"
    check_training_data(folder)
    check_results(folder)
    assert dscd_command("pipeline").stderr.count("up to date") == 8

    # A few steps do not teach the format. So the answer may be unreadable, but it must be the model's.
    options = ["--engine", "llm", "--adapter", trained(folder)["grpo_full"], "--max-tokens", 24, "--format", "json"]
    done = dscd_command("check", "-", *options, stdin="The shop is open. The shop is closed.")
    [report] = json.loads(done.stdout)["documents"]
    assert done.returncode == {"clean": 0, "contradiction": 1, "error": 2}[report["status"]]
    assert report["error"] is None or report["error"].startswith(("the model's answer", "the model says")), report
