"""The default engine with its real models. The documents here are model-written."""

import json

import numpy as np
import pytest

import dscd
from dscd.core.resources import resource

pytestmark = pytest.mark.slow


def quotes(report):
    return [[sentence.plain for sentence in finding.evidence] for finding in report.findings]


def test_every_distinct_contradiction_best_first_and_the_same_each_time():
    text = (
        "The ferry carries 300 passengers. Dogs are welcome on board. The crossing is scenic. "
        "The ferry carries 120 passengers. Dogs are not allowed on board."
    )
    report = dscd.check(text)
    assert sorted(pair[0].split()[0] for pair in quotes(report)) == ["Dogs", "The"]
    assert report.score == report.findings[0].score >= report.findings[1].score
    dscd.check("Another document comes in between. It changes nothing.")
    assert dscd.check(text) == report


def test_more_contradictions_than_one_shortlist_holds():
    things = "ferry kiosk library quarry stable laundry chapel foundry nursery cinema bakery marina".split()  # noqa: SIM905
    rest = "on Sundays during the whole of the summer season, according to the notice that hangs at the town hall."
    text = " ".join(f"The {thing} is {state} {rest}" for state in ("open", "closed") for thing in things)
    assert {first.split()[1] for first, second in quotes(dscd.check(text)) if first.split()[1] in second} == set(things)


def test_a_sentence_that_contradicts_itself():
    sentence = "The museum is free for everyone, and adults pay twelve pounds to enter."
    assert quotes(dscd.check(f"The museum stands by the river. {sentence}")) == [[sentence]]


def test_two_subjects_are_no_contradiction():
    assert dscd.check("The red tram runs at night. The blue tram does not run at night.").status == "clean"


def test_spanish():
    report = dscd.check("El museo abre los lunes. La entrada cuesta cinco euros. El museo no abre los lunes.")
    assert quotes(report) == [["El museo abre los lunes.", "El museo no abre los lunes."]]


def test_the_end_of_a_very_long_sentence_is_read():
    filler = ", ".join(f"crate {number} holds spare bolts" for number in range(130))
    long = f"In the store {filler}, and the fire door is always kept locked."
    report = dscd.check(f"{long} The fire door is never kept locked.", threshold=0.2)
    assert [long, "The fire door is never kept locked."] in quotes(report)


def test_first_page_against_last_page_of_ten_thousand_words():
    lines = resource("nbs/studies/data/everyday-en.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    count = int(np.searchsorted(np.cumsum([len(text.split()) for text in texts]), 10_000)) + 1
    first, last = "The Ardwick observatory was founded in 1894.", "The Ardwick observatory was founded in 1921."
    assert [first, last] in quotes(dscd.check("\n\n".join([first, *texts[:count], last])))


@pytest.mark.parametrize("language", ["en", "es"])
def test_fast_models_agree_with_transformers(language):
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    from dscd.models.embeddings import Embedder
    from dscd.models.entailment import LABELS, Entailment
    from dscd.models.linear import Precision
    from dscd.pairs.scorer import EMBEDDERS, JUDGES

    def reference(kind, checkpoint, *texts):
        model = kind.from_pretrained(checkpoint.name, revision=checkpoint.revision, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.name, revision=checkpoint.revision)
        with torch.no_grad():
            return model(**tokenizer(*texts, return_tensors="pt")), model.config

    pair = ("The bridge was closed for repairs in May.", "The bridge stayed open all year.")
    output, config = reference(AutoModelForSequenceClassification, JUDGES[language], *pair)
    expected = output.logits[:, [config.label2id[label] for label in LABELS]]
    assert torch.allclose(Entailment(JUDGES[language], precision=Precision())([pair]), expected, atol=0.01)
    assert torch.allclose(Entailment(JUDGES[language])([pair]), expected, atol=0.7)
    mean = reference(AutoModel, EMBEDDERS[language], pair[0])[0].last_hidden_state[0].mean(0).numpy()
    assert Embedder(EMBEDDERS[language])([pair[0]])[0] @ mean / np.linalg.norm(mean) > 0.995
