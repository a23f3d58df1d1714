"""Stages 07 and 08 on the real evaluation, with scripted language models. All text here is model-written."""

import csv
import io
import re
import shutil
import subprocess
import sys
import weakref
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dscd.core.answer import format_answer
from dscd.core.errors import DscdError
from dscd.core.files import read_jsonl, write_json, write_jsonl
from dscd.engines.llm import LlmEngine
from dscd.models.chat import Reply
from dscd.stages.catalog import find_stages
from dscd.stages.curves import PANELS
from dscd.stages.evaluate import check_settings, evaluate_methods, methods_of, preflight
from dscd.stages.figures import draw
from dscd.stages.markup import Column, Table, fenced, latex_text, to_csv, to_markdown, visible
from dscd.stages.reference import copy_reference
from dscd.stages.runner import make_job
from dscd.stages.scores import label, read_scores

ROOT = Path(__file__).parent.parent
PARAMETERS = next(stage for stage in find_stages() if stage.name == "evaluate").defaults
PARAMETERS |= {"eval_runs": 3, "eval_max_tokens": 150}
SECRET = "zebrafish"  # in every document of the run, and so in the replies
MODEL = "/home/someone/=my|model_$x^{2$&<b>"
MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])

# For each method: its prompt, how often it is right, and how often it cites a sentence.
SKILLS = {
    "zero-shot": ("zero-shot", 0.5, 0.0),
    "cot": ("cot", 0.6, 0.4),
    "sft": ("trained", 0.7, 0.3),
    "sft_plus": ("trained", 0.7, 0.3),
    "grpo_format": ("trained", 0.7, 0.3),
    "grpo_format_accuracy": ("trained", 0.8, 0.3),
    "grpo_full": ("trained", 1.0, 1.0),
}


@dataclass
class Scripted:
    "A chat model that knows the planted sentence by the word 'never' or 'pay'. Its tokens are words."

    method: str
    asked: list = field(default_factory=list)
    revision: str = "1"

    def ask(self, requests, sampling):
        self.asked += [self.method] * len(requests)
        return [self.reply(request, sampling) for request in requests]

    def reply(self, request, sampling):
        (strategy, skill, width), luck = SKILLS[self.method], Random(f"{self.method} {request.seed(sampling)}")
        sentences = re.findall(r"\[\d+\] ([^[\n]+\.)", request.prompt)
        planted = [sentence for sentence in sentences if re.search("never|pay", sentence)]
        verdict = bool(planted) == (luck.random() < skill)
        quotes = [*sentences[: 1 if luck.random() < skill else 2], *planted] if verdict else []
        thought = "\n".join(f"[{n}] {sentence}" for n, sentence in enumerate(sentences, 1) if luck.random() < width)
        thought += "\n[1-5]" * (self.method == "grpo_format")
        text = format_answer(f"```\n<img src=x> \x1b[2J\n{thought}", verdict, quotes)
        if strategy != "trained":
            text = re.sub("</?(think|answer)>", "", "So. " * int(luck.random() * width * 400) + text)
        length = len(text.split())
        return Reply(text, cut_off=length > sampling.max_tokens, tokens=min(length, sampling.max_tokens), model=MODEL)

    def room(self, prompt):
        return 10_000

    def describe(self):
        return {"model": MODEL, "revision": self.revision}


def scripted(names, parameters=PARAMETERS, **chat):
    def engine(method):
        return LlmEngine(Scripted(method, **chat), SKILLS[method][0], sampling=check_settings(parameters))

    return {method: partial(engine, method) for method in names}


def write_documents(folder, each=10):
    def text(number, last):
        lines = [f"feeds {number + 10} {SECRET} every day", "opens at nine", "sells green tea", "has a tin roof", last]
        return " ".join(f"The aquarium {line}." for line in lines)

    wrong = f"never feeds its {SECRET}"
    positives = {f"p{n}": {"text": text(n, wrong), "evidence": f"The aquarium {wrong}."} for n in range(each)}
    write_json(
        folder / "test.json", {"pos": positives, "neg": {f"n{n}": {"text": text(n, "is blue")} for n in range(each)}}
    )


def write_logs(folder):
    "Made-up logs in the trainers' format."
    for trainer, variants in {"sft": ["sft", "sft_plus"], "grpo": ["format", "format_accuracy", "full"]}.items():
        write_json(folder / trainer / "index.json", {"version": 1, "variants": variants})
        for variant in variants:
            luck, lines = Random(variant), []
            for step in range(1, 61):
                figures = {name: luck.random() * step / 60 for panels in PANELS.values() for name in panels}
                lines.append({"version": 1, "step": step, **figures, "samples": [{"completion": SECRET}]})
            write_jsonl(folder / trainer / variant / "log.jsonl", lines)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    "A run with every method, drawn. Tests do not change it."
    folder = tmp_path_factory.mktemp("run")
    write_documents(folder)
    write_logs(folder)
    evaluate_methods(folder, scripted(SKILLS), PARAMETERS)
    draw(folder)
    return folder


def rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


def contents(folder, pattern="**/*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def test_the_tables_agree_with_a_count_of_the_saved_answers(run):
    table = {row["Method"]: row for row in rows(run / "figures/table1.csv")}
    assert list(table) == [*map(label, SKILLS), "Always yes", "Always no"]
    for method in SKILLS:
        items = read_jsonl(run / "evaluation" / method / "items.jsonl")
        right = sum(item["verdict"] == item["contradictory"] for item in items) / len(items)
        assert len(items) == 60 and float(table[label(method)]["Binary Judgment: Acc."]) == pytest.approx(right)
    yes, no = table["Always yes"], table["Always no"]
    assert (float(yes["Binary Judgment: F1"]), yes["Judge then Find: F1"]) == (pytest.approx(2 / 3), "0.0")
    assert (no["Binary Judgment: Precision"], no["Judge then Find: Acc."]) == ("", "0.5")
    steady = {row["Method"]: float(row["Judge then Find: Cons."]) for row in rows(run / "figures/table2.csv")}
    assert steady["GRPO (all three)"] == 1 and steady["CoT"] < 0.8
    sft, _, gamed, _, full = rows(run / "figures/table3.csv")
    assert (full["Coverage"], full["Well-formed"]) == ("1.0", "1.0")
    assert 0.1 < float(sft["Coverage"]) < 0.5 and float(gamed["Strict coverage"]) < 0.5 < float(gamed["Coverage"])
    _, cot, *_ = rows(run / "figures/answers.csv")
    assert float(cot["Well-formed"]) == 0 < float(cot["No verdict"]) < float(cot["No verdict (high)"])


def test_published_figures_stand_only_in_rows_that_say_so(run):
    for number, count in {1: 8, 2: 6, 3: 8}.items():
        both = rows(run / f"figures/table{number}_published.csv")
        assert [row["Source"] for row in both][-count - 1 :] == ["this run"] + ["published"] * count
        assert "Llama" not in (run / f"figures/table{number}.csv").read_text()
    alone, both = (rows(run / f"figures/{name}.csv") for name in ("table1", "table1_published"))
    assert float(alone[0]["Judge then Find: EHR"]) < float(both[0]["Judge then Find, uncapped: EHR"]) == 1
    ours = both[-5]
    assert (ours["Model"], ours["Judge then Find, uncapped: Acc."]) == ("Llama-3.1-8B-Instruct", "0.511")


def test_every_file_is_drawn_and_the_page_only_shows_text(run):
    files = contents(run / "figures")
    figures = ["figure1", "figure3", "figure4", "coverage", "sft_curves", "grpo_curves"]
    assert all(files[f"{name}.png"][1:4] == b"PNG" and files[f"{name}.pdf"][:4] == b"%PDF" for name in figures)
    assert rb"=my\textbar{}model\_\$x\textasciicircum{}\{2\$\&" in files["table1.tex"]
    page = MARKDOWN.render(files["README.md"].decode())
    assert re.findall(r'<img src="?(\w+)', page) == figures and page.count("<table>") == 8
    assert "<td>=my|model_$x^{2$&amp;&lt;b&gt;</td>" in page and "&lt;img src=x&gt; \\x1b[2J" in page
    assert "Judgment right ✓, evidence right ✓. Coverage 1.00" in page.split("<h3>GRPO (all three)")[1]


NAMES = st.text(
    st.sampled_from("\\`*_[]()<>|&$%#~^{}!=+-@:;/\"', \n\r\t\x00\u202eaé千w.") | st.characters(), max_size=20
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(NAMES)
def test_any_name_is_one_cell_of_plain_text(name):
    table = Table("Caption.", [Column("Model", digits=None), Column("F1")], [[name, 0.5]])
    cells = [token.children for token in MARKDOWN.parse(to_markdown(table)) if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells[2:]] == [visible(name), "0.500", "Caption."]
    _, (saved, figure) = csv.reader(io.StringIO(to_csv(table)))
    assert saved in (visible(name), f"'{visible(name)}") and saved[:1] not in [*"=+-@"] and figure == "0.5"
    plain = re.sub(r"\\text[a-z]+\{\}|\\[`'^~\"]\{\w\}|\\[&%$#_{}]|\{[][*]\}", "", latex_text(name))
    assert plain.isascii() and not set(plain) & set("\\&%$#_{}^~[]*\n")
    assert [token.type for token in MARKDOWN.parse(fenced(f"```\n{name}\n````\n# {name}"))] == ["fence"]


def test_a_stopped_evaluation_goes_on_where_it_was_and_holds_one_model_at_a_time(tmp_path):
    write_documents(tmp_path, each=1)
    asked, alive = [], []

    def evaluated(methods, parameters=PARAMETERS):
        def watched(make):
            assert not any(chat() for chat in alive)
            engine = make()
            engine.chat.cycle = engine  # as torch's modules have
            alive.append(weakref.ref(engine.chat))
            return engine

        asked.clear()
        evaluate_methods(tmp_path, {name: partial(watched, make) for name, make in methods.items()}, parameters)
        return set(asked)

    def killed():
        raise KeyboardInterrupt

    both = scripted(["cot", "sft"], asked=asked)
    with pytest.raises(KeyboardInterrupt):
        evaluated(both | {"sft": killed})
    assert list(read_scores(tmp_path).results) == ["cot"]
    assert (evaluated(both), evaluated(both)) == ({"sft"}, set())
    (tmp_path / "evaluation/cot/items.jsonl").write_text("")
    assert evaluated(both) == {"cot"}
    both |= scripted(["sft"], asked=asked, revision="trained again")
    assert evaluated(both) == {"sft"}
    write_documents(tmp_path, each=2)
    assert evaluated(both) == {"cot", "sft"}
    hotter = PARAMETERS | {"eval_temperature": 1.0}
    with pytest.raises(KeyboardInterrupt):
        evaluated(scripted(["cot"], hotter, asked=asked) | {"sft": killed}, hotter)
    assert set(asked) == {"cot"} and list(read_scores(tmp_path).results) == ["cot"], (
        "sft's results are of other settings"
    )


def test_one_method_and_one_run_are_enough_to_draw(tmp_path):
    write_documents(tmp_path, each=1)
    with pytest.raises(DscdError, match="index.json"):
        draw(tmp_path)
    evaluate_methods(tmp_path, scripted(["zero-shot"]), PARAMETERS | {"eval_runs": 1})
    assert [path.name for path in draw(tmp_path) if path.suffix == ".png"] == ["figure1.png"]
    assert {row["Binary Judgment: Cons."] for row in rows(tmp_path / "figures/table2.csv")} == {""}


def test_the_profiles_evaluate_as_documented(tmp_path, monkeypatch):
    monkeypatch.setenv("DSCD_CACHE", str(tmp_path))
    smoke, laptop, paper = (
        make_job(name, None, None, None, {}).parameters["evaluate"] for name in ("smoke", "laptop", "paper")
    )
    assert all(check.ok for check in preflight(smoke) + preflight(laptop)) and not laptop["eval_data"]
    assert [check.text for check in preflight(paper) if not check.ok] == [
        "contradoc is not downloaded: run dscd data get contradoc"
    ]
    keys = ("runs", "temperature", "top_p", "max_tokens", "evidence_rule", "limit")
    assert [paper[f"eval_{key}"] for key in keys] == [5, 0.7, 0.9, 4096, "bertscore", 0]


@pytest.mark.slow
def test_each_adapter_is_evaluated_on_its_own_base(tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model
    from tiny_models import save_tiny_model, tiny_model

    from dscd.models.adapters import AdapterCard, write_card

    monkeypatch.setenv("DSCD_CACHE", str(tmp_path / "cache"))
    base, other = (
        str(save_tiny_model(tmp_path / str(seed), seed=seed, max_position_embeddings=2048)) for seed in (0, 1)
    )
    for name, under in {"sft/sft": (), "grpo/full": (tmp_path / "sft/sft",)}.items():
        lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        get_peft_model(tiny_model(seed=len(under)), lora).save_pretrained(tmp_path / name)
        write_card(tmp_path / name, AdapterCard(base, under=under))
        write_json((tmp_path / name).with_name("index.json"), {"version": 1, "variants": [Path(name).name]})
    write_documents(tmp_path, each=1)
    parameters = PARAMETERS | {"model": base, "eval_baselines": ["cot"], "eval_runs": 2, "eval_max_tokens": 6}
    evaluate_methods(tmp_path, methods_of(tmp_path, parameters), parameters)
    engines = {method: each["engine"] for method, each in read_scores(tmp_path).results.items()}
    stacks = {method: (each["strategy"], len(each["model"]["adapter_hashes"])) for method, each in engines.items()}
    assert stacks == {"cot": ("cot", 0), "sft": ("trained", 1), "grpo_full": ("trained", 2)}
    with pytest.raises(DscdError, match="sft was trained on"):
        methods_of(tmp_path, parameters | {"model": other})


def redraw(dscd_command, tmp_path):
    "The documented command, where torch cannot be imported."
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    done = dscd_command("pipeline", "--run", "reference", "--from", "figures", PYTHONPATH=str(tmp_path / "blocked"))
    assert done.returncode == 0, done.stderr
    return contents(tmp_path / "outputs/reference/figures")


def test_a_reference_holds_no_text_of_the_run_and_redraws_the_same_figures(run, dscd_command, tmp_path):
    reference = tmp_path / "outputs/reference"
    write_json(reference / "evaluation/of_an_earlier_run/results.json", {})
    write_json(reference / "notes.json", {})
    subprocess.run([sys.executable, "-m", "dscd.stages.reference", run], cwd=tmp_path, check=True)
    copied = contents(reference)
    kinds = {".gitignore", "notes.json", "index.json", "results.json", "case.json", "log.jsonl"}
    assert {Path(name).name for name in copied} == kinds and not (reference / "evaluation/of_an_earlier_run").exists()
    assert (
        SECRET in (run / "evaluation/sft/items.jsonl").read_text()
        and SECRET in (run / "grpo/full/log.jsonl").read_text()
    )
    assert redraw(dscd_command, tmp_path) == contents(run / "figures")

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=reference, check=True, capture_output=True, text=True).stdout

    git("init")
    committed = git("ls-files", "--others", "--exclude-standard").splitlines()
    assert {name for name in committed if not name.startswith("figures/")} == set(copied)
    private = re.compile(f"{SECRET}|/home/someone|{re.escape(str(tmp_path))}".encode())
    assert [name for name in committed if private.search((reference / name).read_bytes())] == []


def test_a_reference_never_replaces_a_run(run, tmp_path):
    write_documents(tmp_path)
    for source, target in [(run, tmp_path), (run, run), (tmp_path / "misspelt", tmp_path / "reference")]:
        with pytest.raises(DscdError):
            copy_reference(source, target)
    assert list(contents(tmp_path)) == ["test.json"] and (run / "evaluation/sft/results.json").exists()


@pytest.mark.skipif(not (ROOT / "outputs/reference/evaluation").exists(), reason="there is no reference run")
def test_the_committed_reference_is_what_its_results_draw(dscd_command, tmp_path):
    shutil.copytree(
        ROOT / "outputs/reference", tmp_path / "outputs/reference", ignore=shutil.ignore_patterns("figures")
    )
    now, committed = redraw(dscd_command, tmp_path), contents(ROOT / "outputs/reference/figures")
    assert now.keys() == committed.keys()
    text = [name for name in now if not name.endswith((".png", ".pdf"))]  # pixels depend on matplotlib's version
    assert [name for name in text if now[name] != committed[name]] == []
