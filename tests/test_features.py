"""The 2008 feature system with the real parser and WordNet. The pairs are model-written."""

import json
import random
from xml.sax.saxutils import escape

import pytest

from dscd.core.errors import DscdError
from dscd.core.resources import resource
from dscd.engines.features import FeatureComparer, alignments
from dscd.pairs.features_wordnet import WordNet
from dscd.reading.download import ARCHIVES, installed
from dscd.reading.rte import RTE_FILES

# text, hypothesis, type, the group of the strongest feature, and words that the explanation must name
CONTRADICTIONS = [
    ("The shop is open on Sundays.", "The shop is not open on Sundays.", "negation", "polarity", "not open"),
    ("Nobody was hurt in the crash.", "Two people were hurt in the crash.", "negation", "polarity", "Nobody"),
    ("She never visited Spain.", "She visited Spain in 2010.", "negation", "polarity", "never"),
    ("He is in the office.", "He isn’t in the office.", "negation", "polarity", "isn't"),
    ("Refunds are accepted within 30 days.", "Refunds are accepted within 14 days.", "numeric", "number", "14 days"),
    ("The storm killed more than 50 people.", "The storm killed 28 people.", "numeric", "number", "more than 50"),
    ("The meeting is on Monday.", "The meeting is on Tuesday.", "numeric", "number", "Tuesday"),
    ("The drug is safe.", "The drug is unsafe.", "antonym", "antonymy", "unsafe"),
    ("Smoking is allowed here.", "Smoking is prohibited here.", "antonym", "antonymy", "prohibited"),
    ("The dog chased the cat.", "The cat chased the dog.", "structural", "structure", "cat chased"),
    ("Anna is taller than Ben.", "Ben is taller than Anna.", "structural", "structure", "Anna"),
    ("The office is in Paris.", "The office is in Berlin.", "structural", "structure", "Berlin"),
    ("The company failed to pay its taxes.", "The company paid its taxes.", "factive", "factivity", "failed"),
    ("Employees must wear a badge.", "Employees do not need to wear a badge.", "factive", "modality", "must"),
    ("Acme is a subsidiary of Siemens.", "Acme owns Siemens.", "structural", "relation", "subsidiary"),
]
OTHERS = [
    ("More than 200 people attended the meeting.", "214 people attended the meeting.", "compatible"),
    ("The trail is 5 km long.", "The trail is 5,000 metres long.", "compatible"),
    ("The door is not open.", "The door is closed.", "compatible"),
    ("Helen sold a piano to Mark.", "Mark bought a piano from Helen.", "compatible"),
    ("She did not visit Spain in 2010.", "She visited Spain in 2012.", "compatible"),
    ("John likes coffee.", "John does not like tea.", "compatible"),
    ("Sales rose in Europe.", "Sales fell in Asia.", "compatible"),
    ("The company has 40 employees.", "The school has 400 pupils.", "unrelated"),
    ("The cat sat on the mat.", "Interest rates rose in March.", "unrelated"),
]


@pytest.fixture
def folders():
    try:
        return {f"DSCD_{name.upper()}": str(installed(name)) for name in ARCHIVES}
    except DscdError as error:
        pytest.skip(str(error))


def compare(text, hypothesis):
    return next(FeatureComparer().compare([(text, hypothesis)]))


@pytest.mark.slow
@pytest.mark.parametrize(("text", "hypothesis", "kind", "group", "words"), CONTRADICTIONS)
def test_a_contradiction_names_its_feature_and_its_words(folders, text, hypothesis, kind, group, words):
    found = compare(text, hypothesis)
    assert (found.label, found.type) == ("contradiction", kind)
    assert found.explanation.startswith(group) and words in found.explanation


@pytest.mark.slow
@pytest.mark.parametrize(("text", "hypothesis", "label"), OTHERS)
def test_a_difference_is_not_always_a_contradiction(folders, text, hypothesis, label):
    found = compare(text, hypothesis)
    assert (found.label, found.type) == (label, None) and found.score < 0.5


@pytest.mark.slow
def test_no_text_contradicts_itself(folders):
    texts = [text for case in CONTRADICTIONS + OTHERS for text in case[:2]]
    assert {found.label for found in FeatureComparer().compare(zip(texts, texts, strict=True))} == {"compatible"}


@pytest.mark.slow
def test_the_right_sentence_of_a_long_text_is_found(folders):
    filler = " ".join(f"The school opened in {year}." for year in range(1900, 1940))
    found = compare(f"{filler}\r\n\r\nThe museum opened\nin 1990. {filler}", "The museum opened in 1992.")
    assert found.explanation == 'number.date: "1990" against "1992"'


@pytest.mark.slow
def test_any_jumble_of_words_gets_a_one_to_one_alignment_and_a_verdict(folders):
    words = " ".join(text for case in CONTRADICTIONS + OTHERS for text in case[:2]).split() + list('-,("?') + ["🙂"]
    draw = random.Random(0)
    pairs = [
        tuple(" ".join(["The", "and", *draw.choices(words, k=draw.randrange(20))]) for _ in "ab") for _ in range(100)
    ]
    for alignment in alignments([*pairs, ("", ""), ("?", "It is.")]):
        targets = list(alignment.to.values())
        assert len(set(targets)) == len(targets) and set(targets) <= set(alignment.text.nodes)
        found = FeatureComparer("none").judge(alignment)
        assert 0 <= found.score <= 1 and (found.label == "contradiction") == (found.type is not None)


@pytest.mark.slow
def test_the_command_compares_each_line_that_it_can(folders, dscd_command):
    pairs = [CONTRADICTIONS[4][:2], ("La tienda está abierta.", "La tienda no abre los lunes."), OTHERS[0][:2]]
    lines = "".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in pairs)
    done = dscd_command("compare", "--engine", "features", "--pairs", "-", "--format", "json", stdin=lines, **folders)
    first, _, last = map(json.loads, done.stdout.splitlines())
    assert (first["label"], first["type"], last["label"]) == ("contradiction", "numeric", "compatible")
    assert done.returncode == 2 and "reads English" in done.stderr


@pytest.mark.slow
def test_papermill_runs_the_study(folders, tmp_path):
    import papermill

    cases = [("NO", kind, text, hypothesis) for text, hypothesis, kind, _, _ in CONTRADICTIONS]
    cases += [("YES", "", text, hypothesis) for text, hypothesis, _ in [*OTHERS, CONTRADICTIONS[0][:3]]]
    pairs = (
        f'<pair entailment="{y}" type="{kind}"><t>{escape(t)}</t><h>{escape(h)}</h></pair>' for y, kind, t, h in cases
    )
    content = f"<all>{''.join(pairs)}</all>"
    for name in RTE_FILES.values():
        (tmp_path / name).write_text(content, encoding="utf-8")
    parameters = {"data": str(tmp_path), "output": str(tmp_path), "nli_files": "none"}
    papermill.execute_notebook(resource("nbs/studies/contradictions_2008.ipynb"), None, parameters, progress_bar=False)
    tables = (tmp_path / "contradictions-2008.md").read_text(encoding="utf-8")
    assert "| RTE3_test | 15 | 25 | 72 | 800 |" in tables and "| features | 93.8 | 100.0 |" in tables


def test_a_wordnet_that_does_not_match_its_index_is_named(tmp_path):
    for part in "noun", "verb", "adj", "adv":
        (tmp_path / f"index.{part}").write_text("cat n 1 0 1 0 00000004\n")
        (tmp_path / f"data.{part}").write_text("00000000 05 n 01 cat 0 000 | a pet\n")
    with pytest.raises(DscdError, match="data.noun does not match its index"):
        WordNet(tmp_path).entry("cat", "n")
