"""The rule-based editor: what it writes, what it declines, and that it gives no label away by shape."""

import re
from collections import Counter
from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.answer import parse_answer
from dscd.core.citations import cited, strictly_cited
from dscd.core.files import read_jsonl
from dscd.core.resources import resource
from dscd.pairs.alterations import alterations, other_amount
from dscd.pairs.alterations_clause import main_clause
from dscd.pairs.alterations_lexicon import ENGLISH
from dscd.training.funnel import Lost
from dscd.training.records import Draft
from dscd.training.rule_editor import restated, rule_edits
from dscd.training.teacher import composed

DRAFTS = [Draft.of(record["text"]) for record in read_jsonl(resource("examples/sources.jsonl"))]
SENTENCES = [line.text for draft in DRAFTS for line in draft.lines]
QUICK = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def by_kind(sentence):
    return {altered.kind: altered.text for altered in alterations(sentence, "en")}


@pytest.mark.parametrize(
    "sentence, kind, expected",
    [
        ("The guide carries a radio.", "negation", "The guide does not carry a radio."),
        ("Staff must wear a badge.", "negation", "Staff must not wear a badge."),
        ("Visitors can use the lift.", "negation", "Visitors cannot use the lift."),
        ("The crew did not find the wreck.", "negation", "The crew found the wreck."),
        ("But she took the key and opened the gate.", "negation", "She did not take the key."),
        ("Ida Moss, a vet, runs the farm.", "negation", "Ida Moss does not run the farm."),
        ("In 1950, the dam was built by hand.", "negation", "In 1950, the dam was not built by hand."),
        ("The plan was an expensive mistake.", "antonym", "The plan was a cheap mistake."),
        ("Ashby lost the final on Sunday.", "antonym", "Ashby won the final on Sunday."),
        ("The town is north of Leeds.", "antonym", "The town is south of Leeds."),
        ("The wall is 3 metres (10 ft) high.", "numeric", "The wall is 6 metres high."),
        ("The ticket costs $2.50 at the door.", "numeric", "The ticket costs $5.00 at the door."),
        ("The talk starts at 09:30 in the hall.", "numeric", "The talk starts at 07:30 in the hall."),
        ("Hull is larger than York.", "structural", "York is larger than Hull."),
        ("The king was succeeded by Edward in 1066.", "structural", "Edward was succeeded by the king in 1066."),
    ],
)
def test_alterations_are_grammatical(sentence, kind, expected):
    assert by_kind(sentence)[kind] == expected


@pytest.mark.parametrize(
    "sentence, why",
    [
        ("Although the bridge was shut, we went on.", "the first verb is in a subordinate clause"),
        ("The fee is refunded if the tour is cancelled.", "a condition"),
        ("The bridge is unsafe, the mayor said.", "reported speech"),
        ("Many of the rooms have a view.", "many others may have none"),
        ("The trains could be late.", "a possibility"),
        ("The men killed in the blast were miners.", "a participle that looks like the verb"),
        ("Fourteen guests left the party.", "others may have stayed"),
        ("Nobody was hurt in the fire.", "a negative subject"),
        ("The club has never won the cup.", "a second negation"),
        ("Is the bridge open on Sundays?", "a question"),
    ],
)
def test_sentences_that_no_rule_can_contradict(sentence, why):
    assert by_kind(sentence) == {}, why


@pytest.mark.parametrize(
    "sentence, kind",
    [
        ("The hall holds at least 200 people.", "numeric"),
        ("The walk takes 2 to 3 hours.", "numeric"),
        ("The club joined the Big Ten schools.", "numeric"),
        ("The three pigs built a house.", "numeric"),
        ("She visited Rome in 1990.", "numeric"),
        ("The city reduced the fleet from 80 to 5.", "antonym"),
        ("He lost his hat in the wind.", "antonym"),
        ("The mill is owned by the Millers.", "structural"),
    ],
)
def test_alterations_that_would_be_wrong_or_harmless(sentence, kind):
    assert main_clause(sentence, "en") and kind not in by_kind(sentence)


WORDS = sorted({word for sentence in SENTENCES for word in sentence.split()} | {",", "(", ")", "0", "1,0", "٣", ""})


@QUICK
@given(
    st.sampled_from(SENTENCES), st.integers(0, 8), st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=3)
)
def test_any_text_gives_tidy_new_sentences_or_none(sentence, place, noise):
    words = sentence.split()
    text = " ".join([*words[:place], *noise, *words[place:]])
    for altered in alterations(text, "en"):
        assert altered.text not in (text, main_clause(text, "en").text)
        assert altered.text.endswith(".") and altered.text == " ".join(altered.text.split())
        assert altered.now.lower() in altered.text.lower()


@QUICK
@given(st.integers(2, 10**9), st.sampled_from(["{:,}", "{}", "{}.5"]), st.booleans())
def test_another_amount_is_far_off_plural_and_still_a_percentage(number, style, up):
    old, new = (
        float(text.replace(",", "")) for text in (style.format(number), other_amount(style.format(number), ENGLISH, up))
    )
    assert max(old, new) / min(old, new) >= 1.7 and new >= 2
    assert new <= 100 or old > 100


def versions(draft, seed):
    made = [restated(draft, Random(seed))]
    with suppress(Lost):
        made += rule_edits(draft, 5, Random(seed))
    return made


def test_the_bundled_documents_allow_all_four_kinds():
    kinds = Counter(version["type"] for draft in DRAFTS for version in versions(draft, 0)[1:2])
    assert kinds.total() >= 38 and set(kinds) >= {"structural", "antonym", "numeric"}
    assert "negation" in {version["type"] for draft in DRAFTS for version in versions(draft, 0)}


@QUICK
@given(st.sampled_from(DRAFTS), st.integers())
def test_both_labels_have_the_same_shape_and_their_traces_earn_strict_coverage(draft, seed):
    for version in versions(draft, seed):
        sentences = version["sentences"]
        assert len(sentences) == len(draft.lines) and version["text"] == " ".join(sentences)
        answer = parse_answer(composed(version, Random(seed)))
        assert answer.strict and answer.verdict == version["contradictory"]
        assert set(answer.quotes) == set(version["evidence"])
        *lines, _ = answer.reasoning.splitlines()
        numbers = [int(re.fullmatch(r"\[(\d+)\] is about \S+( \S+){0,3}\.", line)[1]) for line in lines]
        assert numbers == sorted(cited(answer.reasoning, len(sentences)))
        assert numbers == sorted(strictly_cited(answer.reasoning, sentences))
        assert 0.2 <= len(numbers) / len(sentences) <= 0.6
