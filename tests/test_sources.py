"""Stage 01: what is read, what is kept out, and what is kept apart."""

import json
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.errors import DscdError
from dscd.core.files import read_jsonl, write_json, write_jsonl
from dscd.core.resources import resource
from dscd.reading.excerpts import excerpts
from dscd.reading.text import parse
from dscd.stages.sources import PILES, Passage, choose, select

BUNDLED = read_jsonl(resource("examples/sources.jsonl"))
TEXTS = [record["text"] for record in BUNDLED]
EVERYTHING = dict.fromkeys(PILES, 0) | {"sft_clean": 1000}


def chosen(sources, **changes):
    defaults = {"seed": 0, "evaluation": "", "language": "en", "excerpt_sentences": "", "excerpt_words": 170}
    return select(defaults | EVERYTHING | {"sources": str(sources)} | changes)


def corpus(folder, texts):
    write_jsonl(folder / "mine.jsonl", ({"text": text} for text in texts))
    return folder / "mine.jsonl"


def test_the_bundled_documents_are_short_marked_and_unseen_by_the_default_scorer():
    assert {record["made_by"] for record in BUNDLED} == {"model-written"}
    assert {len(parse(text).sentences) for text in TEXTS} <= {6, 7, 8}
    trained = resource("nbs/studies/data/everyday-en.jsonl").read_text(encoding="utf-8")
    assert not [text for text in TEXTS if text[:60] in trained]


def test_the_laptop_profile_asks_for_sources_and_cuts_them(dscd_command, tmp_path):
    command = ["pipeline", "--profile", "laptop", "--to", "sources"]
    refused = dscd_command(*command)
    assert refused.returncode == 2 and "-p sources PATH" in refused.stderr
    for number in range(10):
        (tmp_path / f"{number}.md").write_text("# Four reports\n\n" + "\n\n".join(TEXTS[number::10]))
    done = dscd_command(*command, "-p", "sources", ".")
    assert done.returncode == 0 and "too few sources for 280" in done.stderr, done.stderr
    saved = tmp_path / "outputs" / "laptop" / "sources.jsonl"
    records = read_jsonl(saved)
    assert {len(parse(record["text"]).sentences) for record in records} <= set(range(6, 11))
    assert len({(record["group"], record["split"], record["role"]) for record in records}) == 10 < len(records)
    assert len({(record["split"], record["role"]) for record in records}) == 6
    assert str(tmp_path) not in saved.read_text()
    (saved.parent / "table.md").write_text("The results of a run are not among its sources.")
    assert dscd_command(*command, "-p", "sources", ".").stderr == "01_sources: up to date\n"


def test_the_paper_profile_names_the_downloads_that_it_lacks(dscd_command):
    done = dscd_command("pipeline", "--profile", "paper", "--to", "sources", "--dry-run")
    assert done.returncode == 2
    assert "dscd data get storysumm" in done.stdout and "dscd data get contradoc" in done.stdout


def test_the_seed_decides_the_piles_and_the_order_of_the_file_does_not(tmp_path):
    write_jsonl(tmp_path / "a" / "mine.jsonl", BUNDLED)
    write_jsonl(tmp_path / "b" / "mine.jsonl", reversed(BUNDLED))
    counts = dict.fromkeys(PILES, 5)
    assert chosen(tmp_path / "a/mine.jsonl", **counts) == chosen(tmp_path / "b/mine.jsonl", **counts)
    assert chosen(tmp_path / "a/mine.jsonl", **counts) != chosen(tmp_path / "a/mine.jsonl", **counts, seed=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_another_way_gives_the_same_records(tmp_path, encoding):
    path = corpus(tmp_path, TEXTS[:5])
    clean = chosen(path)
    lines = (json.dumps({"text": text.replace(". ", ".  ")}) for text in TEXTS[:5])
    path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert chosen(path) == clean


def test_every_loss_is_counted_with_its_reason(tmp_path):
    spanish = "Los trenes salen muy pronto. Hay más plazas los lunes. Los niños viajan gratis y sin billete."
    edited = TEXTS[1].replace("three goals", "no goals").replace(",", " ,").replace(". ", ".")
    write_json(tmp_path / "test.json", {"pos": {"1": {"text": edited, "evidence": "no goals"}}, "neg": {}})
    path = corpus(tmp_path, [*TEXTS[:3], TEXTS[0].replace("120", "130"), "Too short.", "", spanish])
    records, counts = chosen(path, evaluation=str(tmp_path / "test.json"))
    assert {record["text"] for record in records} == {TEXTS[0], TEXTS[2]}
    lost = {"a copy": 1, "overlaps the evaluation set": 1, "under 3 sentences": 2, "another language": 1}
    assert counts["dropped"] == lost


def test_lines_with_one_id_are_one_document(tmp_path):
    write_jsonl(tmp_path / "parts.jsonl", ({"id": number // 2, "text": text} for number, text in enumerate(TEXTS)))
    write_json(tmp_path / "test.json", {"pos": {}, "neg": {"1": {"text": TEXTS[0]}}})
    records, _ = chosen(tmp_path / "parts.jsonl", evaluation=str(tmp_path / "test.json"), **dict.fromkeys(PILES, 40))
    assert {record["text"] for record in records} == set(TEXTS[2:])
    assert len({(record["group"], record["split"], record["role"]) for record in records}) == 19


def test_a_passage_that_two_documents_share_is_used_once(tmp_path):
    texts = [f"{TEXTS[0]}\n\nMore\n\n{TEXTS[first]} {TEXTS[first + 1]}" for first in (1, 3)]
    records, counts = chosen(corpus(tmp_path, texts), excerpt_sentences="7")
    assert sorted(record["text"] for record in records) == sorted(TEXTS[:5])
    assert counts["dropped"] == {"a copied excerpt": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "Fine."}\n{"text": ', "a.jsonl:2: not JSON"),
        ("a.jsonl", b'{"text": 7}', 'record 1 has no "text"'),
        ("a.json", b'[{"text": "Fine."}]', "as a .jsonl file"),
        ("a.txt", bytes(range(256)), "not a text file"),
        ("a.jsonl", b"", "0 documents are usable"),
    ],
)
def test_a_bad_source_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DscdError, match=message):
        chosen(tmp_path / name)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 8), min_size=6, max_size=30), st.tuples(*[st.integers(1, 20)] * 6), st.integers(0, 9))
def test_no_document_has_two_uses_and_no_pile_is_empty_or_overfull(sizes, counts, seed):
    passages = [Passage(str(group), f"{group} {part}") for group, size in enumerate(sizes) for part in range(size)]
    wanted = dict(zip(PILES.values(), counts, strict=True))
    records = choose(passages, wanted, seed, too_long=lambda text: False)
    uses = {(record["group"], record["split"], record["role"]) for record in records}
    assert len(uses) == len({record["group"] for record in records})
    assert len({record["id"] for record in records}) == len(records)
    got = Counter((record["split"], record["role"]) for record in records)
    assert all(1 <= got[pile] <= count for pile, count in wanted.items())


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from([" ", "\n\n", "\n\n# The heading\n\n"]), max_size=25), st.integers(5, 40))
def test_excerpts_are_consecutive_prose_and_share_no_sentence(gaps, words):
    text = "".join(f"The box holds {n} {'red ' * (n % 4)}pens.{gap}" for n, gap in enumerate(gaps))
    found = excerpts(parse(text, markdown=True), range(2, 5), words, Random(0))
    numbers = [[int(word) for word in excerpt.split() if word.isdigit()] for excerpt in found]
    for run in numbers:
        assert 2 <= len(run) <= 4 and run == list(range(run[0], run[-1] + 1))
        assert not any("#" in gaps[number] for number in run[:-1])
    assert max(Counter(number for run in numbers for number in run).values(), default=1) == 1
    assert bool(found) == any("#" not in gap for gap in gaps[:-1])
