"""Seeded properties of quantities, reasons and marks."""

import random
import re

import pytest

from dscd.core.report import Finding
from dscd.pairs.explain import explained
from dscd.pairs.quantities import agree, clash, quantities
from dscd.reading.text import parse

PIECES = """
0 1 5 12 31 99 2020 1990s 1,000 1.000 3.5 1.2.3 13/13/2020 00/00/0000 2020-00-39 9:30 24:00 -4 $ € % °F km m
days años mil millón million hundred half a an un una medio y and to between entre over más de than about at
least before May marzo Friday pm noon first 3rd 2º twice aged not no sin failed open closed sube baja but , .
; - — ( ) İ ſ K ² ٣ ½ ß ñ 中 * _ `
"""


def noise(rng):
    return "".join(
        rng.choice(PIECES.split()) + rng.choice(["", " ", " ", " ", "\n"]) for _ in range(rng.randint(0, 14))
    )


@pytest.mark.parametrize("language", ["en", "es"])
def test_quantities_are_ordered_spans_that_never_clash_with_themselves(language):
    rng, count = random.Random(0), 0
    for text in (noise(rng) for _ in range(800)):
        found, end = quantities(text, language), 0
        for one in found:
            assert end <= one.start < one.end and text[one.start : one.end] == one.text, text
            assert one.low <= one.high and agree(one, one), text
            assert all(clash(one, other) == clash(other, one) for other in found), text
            end, count = one.end, count + 1
    assert count > 500


@pytest.mark.parametrize("language", ["en", "es", "fr"])
def test_any_finding_gets_a_reason_and_marks_inside_its_evidence(language):
    rng = random.Random(1)
    for _ in range(80):
        sentences = parse(f"The shop is {noise(rng)}\n\nThe shop is {noise(rng)}", markdown=True).sentences
        for evidence in sentences[:1], sentences[:2], sentences[:3]:
            finding = explained(Finding(1.0, evidence), language)
            assert finding.explanation
            for sentence, marks in zip(evidence, finding.marks, strict=True):
                assert all(sentence.start <= start < end <= sentence.end for start, end in marks)


def test_marks_survive_any_markup_and_wrapping():
    rng = random.Random(2)
    dresses = ["{}", "{}", "**{}**", "*{}*", "<b>{}</b>", "[{}](30-days.md)", "~~30 days~~ {}"]

    def dressed(sentence):
        words = [rng.choice(dresses).format(word) for word in sentence.split()]
        pairs = zip(sentence.split(), words, strict=True)
        return (
            ">" + "".join(rng.choice([" ", "\r\n> "] if "day" in plain else " ") + word for plain, word in pairs) + "."
        )

    for _ in range(100):
        source = f"# Terms\n\n{dressed('Send it back within 30 days or pay')}\n\n{dressed('You have 14 days for that')}"
        finding = explained(Finding(1.0, parse(source, markdown=True).sentences[1:]), "en")
        assert finding.explanation == "30 days against 14 days", source
        for number, [(start, end)] in zip(("30", "14"), finding.marks, strict=True):
            shown = re.sub(r"~~.*?~~|\(.*?\)|<.*?>", " ", source[start:end])
            assert re.findall(r"\w+", shown) == [number, "days"], source
