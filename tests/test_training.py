"""Real launches of both trainers on tiny models, and what is checked before one."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from ipaddress import ip_address
from types import SimpleNamespace

import psutil
import pytest
from tiny_models import save_tiny_model

from dscd.core.errors import DscdError
from dscd.core.files import read_jsonl, write_jsonl
from dscd.stages.grpo import grpo_jobs, on_sft
from dscd.stages.runner import checks, make_job
from dscd.stages.sft import sft_jobs
from dscd.stages.variants import train_all
from dscd.training.folders import is_finished
from dscd.training.jobs import GrpoRecipe, SftRecipe, write_job
from dscd.training.launcher import settled, train

# A tiny model learns to cite within seconds, and citing more or less is enough for GRPO to tell samples apart.
TRACES = ["<think>[1]", "<think>[1-3]"]
SETTINGS = {"sft_steps": 40, "sft_batch": 4, "sft_micro_batch": 2, "sft_learning_rate": 0.01, "sft_max_tokens": 200}
SETTINGS |= {"grpo_steps": 16, "grpo_rewards": "exact", "grpo_completion_tokens": 14, "grpo_learning_rate": 0.002}
SETTINGS |= {"checkpoint_steps": 4}


def stages(profile="smoke", **settings):
    job = make_job(profile, None, "sft", "grpo", {key: str(value) for key, value in settings.items()})
    return job, *(job.arguments(stage) for stage in job.stages)


def new_run(folder, kind, **settings):
    "The jobs of both stages, on eight examples and one that is too long."
    record = {"version": 1, "contradictory": False, "evidence": [], "sentences": ["One.", "Two.", "Three."]}
    prompts = [f"Is {number} odd{'?' * number}" for number in range(8)] + ["Long. " * 100]
    records = [record | {"id": str(n), "prompt": text, "completion": TRACES[n % 2]} for n, text in enumerate(prompts)]
    for name in "sft", "rl":
        write_jsonl(folder / f"{name}.jsonl", records)
    _, *both = stages(model=save_tiny_model(folder / "model", kind), **SETTINGS | settings)
    sft, grpo = (parameters | {"run_dir": str(folder)} for parameters in both)
    return SimpleNamespace(sft=sft_jobs(sft)[0], grpo=grpo_jobs(grpo)[0], sft_parameters=sft, grpo_parameters=grpo)


def processes_of(job):
    return [each for each in psutil.process_iter(["cmdline"]) if str(job.file) in (each.info["cmdline"] or [])]


def survivors(job):
    psutil.wait_procs(processes_of(job), timeout=20)
    return processes_of(job)


def resume(job):
    "Finish a job that was stopped after its first checkpoint, and see that it did not start again."
    before, said = (job.work / "log.jsonl").read_text().splitlines()[:4], []
    train(job, said.append)
    assert "resuming from checkpoint-" in said[0] and not any("step 4/" in line for line in said)
    assert (job.folder / "log.jsonl").read_text().splitlines()[:4] == before


def check_adapters(run):
    import torch

    from dscd.models.adapters import merged_model
    from dscd.models.causal import find_model, load_model
    from dscd.models.linear import Precision

    models = [load_model(find_model(run.sft.model), Precision())]
    models += [merged_model(job.folder, precision=Precision()) for job in (run.sft, run.grpo)]
    base, sft, grpo = (model(torch.arange(2, 30)[None]).logits for model in models)
    assert (sft - base).abs().mean() > (grpo - sft).abs().mean() > 1e-3  # GRPO's adapter lies on SFT's

    for job in run.sft, run.grpo:
        summary, log = json.loads((job.folder / "training.json").read_text()), read_jsonl(job.folder / "log.jsonl")
        assert (summary["examples"], summary["dropped"], summary["layout"]["ranks"]) == (8, 1, job.layout.ranks)
        assert [line["step"] for line in log] == list(range(1, job.recipe.steps + 1))
        assert all(line["tokens"] > 0 for line in log) and not job.work.exists()
    losses = [line["loss"] for line in read_jsonl(run.sft.folder / "log.jsonl")]
    assert losses[-1] < losses[0] / 3
    for line in log:
        assert line["reward"] == pytest.approx(line["format"] + line["accuracy"] + line["coverage"], abs=1e-5)
        assert line["strict_coverage"] == 0 and len(line["samples"]) == 4
    assert any(line["coverage"] > 0 for line in log)


KILLED_AT_STEP_5 = """
import os, pathlib, sys
from dscd.training.jobs import read_job
from dscd.training.launcher import train
train(read_job(pathlib.Path(sys.argv[1])), lambda line: "step 5/" in line and os.kill(os.getpid(), 9))
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    "One rank. GRPO is killed with `kill -9`, and resumed."
    run = new_run(tmp_path_factory.mktemp("llama run"), "llama")
    train_all("sft", [run.sft], run.sft_parameters)
    run.grpo = on_sft(run.grpo, run.grpo_parameters)
    write_job(run.grpo)
    assert subprocess.run([sys.executable, "-c", KILLED_AT_STEP_5, run.grpo.file]).returncode == -signal.SIGKILL
    assert survivors(run.grpo) == [] and not (run.grpo.work / "saved").exists()
    resume(run.grpo)
    return run


@pytest.mark.slow
def test_llama_on_one_rank(llama):
    check_adapters(llama)


@pytest.mark.slow
def test_qwen2_on_two_ranks_with_zero3_and_offload(tmp_path):
    run = new_run(tmp_path, "qwen2", zero="zero3_offload", activation_checkpointing=True, grpo_steps=3)
    run.sft, run.grpo = (replace(job, layout=replace(job.layout, ranks=2, gpu=False)) for job in (run.sft, run.grpo))
    listening = []

    def interrupt(line):
        if "step 5/" in line:
            sockets = [each for process in processes_of(run.sft) for each in process.net_connections()]
            listening.extend(ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(run.sft, interrupt)
    assert listening and all(address.is_loopback for address in listening)
    assert survivors(run.sft) == []
    resume(run.sft)
    train(run.grpo)
    check_adapters(run)


@pytest.mark.slow
def test_a_failed_launch_says_why_and_keeps_the_earlier_adapter(llama):
    with pytest.raises(DscdError, match="training sft/sft failed: sft_lora_targets: the model has no q_prj"):
        train(replace(llama.sft, recipe=replace(llama.sft.recipe, lora_targets="q_prj")))
    assert is_finished(settled(llama.sft)) and survivors(llama.sft) == []
    shutil.rmtree(llama.sft.work)


@pytest.mark.slow
def test_a_finished_variant_is_trained_again_only_if_its_result_would_differ(llama):
    said = []
    train(replace(llama.grpo, layout=replace(llama.grpo.layout, zero="zero3"), checkpoint_steps=7), said.append)
    assert said == ["grpo/full: already trained on this data with these settings"]
    assert not is_finished(settled(replace(llama.grpo, recipe=replace(llama.grpo.recipe, coverage_weight=0))))
    with pytest.raises(DscdError, match="the SFT adapter was trained on"):
        on_sft(replace(llama.grpo, model="another/model"), llama.grpo_parameters)


@pytest.mark.slow
def test_a_moved_adapter_finds_its_model_and_prompt(llama, tmp_path):
    from dscd.models.adapters import adapter_stack, read_card
    from dscd.models.chat import Request, Sampling
    from dscd.models.local import LocalChat

    moved = shutil.copytree(llama.grpo.folder, tmp_path / "moved").resolve()
    assert adapter_stack(moved) == [moved / "under", moved] and read_card(moved).strategy == "trained"
    [reply] = LocalChat(None, moved).ask([Request("Is 2 odd??")], Sampling(0, max_tokens=14))
    assert reply.text in TRACES


def test_the_paper_profile_is_appendix_a():
    _, sft, grpo = stages("paper")
    (sft, plus), (*ablations, full) = sft_jobs(sft), grpo_jobs(grpo)
    lora = {"lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0.1, "lora_targets": "q_proj,v_proj"}
    assert sft.recipe == plus.recipe == SftRecipe(epochs=3, learning_rate=1e-4, max_tokens=4096, **lora)
    grpo = {"learning_rate": 5e-5, "prompt_tokens": 8192, "completion_tokens": 4096, "generations": 4, "beta": 0.04}
    assert full.recipe == GrpoRecipe(epochs=1, rewards="exact", evidence_rule="bertscore", **grpo, **lora)
    assert [(job.layout.ranks, *job.layout.split(job.recipe)) for job in (sft, full)] == [(4, 1, 8), (8, 4, 2)]
    assert {(job.layout.zero, job.layout.activation_checkpointing) for job in (sft, full)} == {("zero3_offload", True)}
    assert [(job.recipe.accuracy_weight, job.recipe.coverage_weight) for job in ablations] == [(0, 0), (1, 0)]


@pytest.fixture
def preflight(tmp_path, monkeypatch):
    "The checks of both stages, with a model that needs no hub."
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name in "config.json", "model.safetensors":
        (tmp_path / "model" / name).touch()
    (tmp_path / "hosts").write_text("one.invalid slots=8\ntwo.invalid slots=8\n")

    def run(profile="smoke", **settings):
        job, *_ = stages(profile, **{"model": "model"} | settings)
        return [check for stage in job.stages for check in checks(job, stage)]

    return run


def test_a_dry_run_prints_every_launch_and_writes_nothing(preflight, tmp_path):
    launches = [check.text for check in preflight("paper", hostfile="hosts") if "deepspeed --" in check.text]
    names = ["sft/sft", "sft/sft_plus", "grpo/format", "grpo/format_accuracy", "grpo/full"]
    assert [text.partition(":")[0] for text in launches] == names
    assert "hosts --num_gpus 2 " in launches[0] and "hosts --num_gpus 4 " in launches[-1]
    assert all(check.ok for check in preflight()) and not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"model": "./missing"}, "not a folder with a model"),
        ({"sft_gpus": 2, "hostfile": "missing"}, "cannot read the hostfile"),
        ({"grpo_gpus": 32, "grpo_batch": 8, "hostfile": "hosts"}, "asks for 32 GPUs, and there are 16"),
        ({"sft_micro_batch": 3}, "change sft_batch or sft_micro_batch"),
        ({"grpo_variants": "ful"}, "did you mean full?"),
        ({"zero": "zero9"}, "no ZeRO setting 'zero9'"),
        ({"grpo_rewards": "loose"}, "grpo_rewards must be strict or exact"),
        ({"grpo_evidence_rule": "vibes"}, "unknown evidence rule"),
        ({"grpo_variants": "format", "grpo_format_weight": 0}, "when no other reward counts"),
        ({"checkpoint_steps": 0}, "checkpoint_steps must be 1 or more"),
        ({"vllm": True}, "-p vllm false"),
    ],
)
def test_a_wrong_setting_is_found_before_any_launch(preflight, settings, complaint):
    assert any(complaint in check.text for check in preflight(**settings) if not check.ok)
