"""What the rewards pay for, and what they must not."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.answer import format_answer
from dscd.scoring.evidence import Matcher
from dscd.training.rewards import Rewards, accuracy_reward, coverage_reward, format_reward

SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "Tickets are sold in the blue kiosk.",
    "Dogs travel free on the lower deck.",
    "The crossing takes forty minutes.",
    "A café serves soup and sandwiches.",
    "Bicycles must be chained to the rail.",
    "In winter the timetable is shorter.",
    "Life jackets lie under every seat.",
    "The captain greets each passenger.",
    "Every dog needs a ticket of its own.",
]
FREE, PAYS = SENTENCES[2], SENTENCES[9]
POSITIVE = {"sentences": SENTENCES, "contradictory": True, "evidence": [PAYS, FREE]}
NEGATIVE = {"sentences": SENTENCES[:9], "contradictory": False, "evidence": []}
MATCHER = Matcher("containment")
GOOD = format_answer("[3] lets dogs travel free. [10] wants a ticket for every dog.", True, [FREE, PAYS])
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def yes(*quotes):
    return format_answer("Hm.", True, quotes)


@pytest.mark.parametrize(
    "completion, reward",
    [
        pytest.param(GOOD, 1, id="as taught"),
        pytest.param(f"\n{GOOD}\n", 1, id="white space is no content"),
        pytest.param(f"{GOOD} Hope that helps.", 0, id="text after the answer"),
        pytest.param(f"Sure! {GOOD}", 0, id="text before the reasoning"),
        pytest.param(GOOD.replace("</think>", "</think> So:"), 0, id="text between the two"),
        pytest.param(GOOD + GOOD, 0, id="two answers"),
        pytest.param(GOOD.removesuffix("</answer>"), 0, id="cut off"),
        pytest.param(GOOD.replace("Evidence", "Quotes"), 0, id="no Evidence"),
        pytest.param(format_answer("", False, []), 0, id="no reasoning"),
        pytest.param("", 0, id="nothing"),
    ],
)
def test_format(completion, reward):
    assert format_reward(completion) == reward


@pytest.mark.parametrize(
    "completion, strict, exact",
    [
        pytest.param(yes(FREE, PAYS), 2, 2, id="both gold sentences"),
        pytest.param(yes(PAYS), 1.5, 1.5, id="one of two"),
        pytest.param(yes(PAYS, PAYS.upper()), 1.5, 1.5, id="one of two, twice"),
        pytest.param(yes(f"{FREE} {PAYS}"), 2, 2, id="both in one quote"),
        pytest.param(yes(SENTENCES[0]), -1, -1, id="wrong evidence"),
        pytest.param(yes(), -1, -1, id="no evidence"),
        pytest.param(yes(""), -1, -1, id="an empty quote"),
        pytest.param(yes("dog"), -1, -1, id="a word of the gold sentence"),
        pytest.param(yes(*SENTENCES), -1, 2, id="every sentence"),
        pytest.param(yes(" ".join(SENTENCES)), -1, 2, id="the document as one quote"),
        pytest.param(yes(*(text[:25] for text in SENTENCES)), -1, 2, id="a piece of every sentence"),
        pytest.param(yes(FREE, PAYS, SENTENCES[0]), -1, 2, id="one quote too many"),
        pytest.param(format_answer("Hm.", False, [FREE, PAYS]), 0, 0, id="wrong verdict"),
        pytest.param(f'Judgment: yes\nEvidence: ["{PAYS}"]', 0, 0, id="no answer tags"),
        pytest.param(f"<think>{yes(PAYS)[8:].replace('</think>', '')}</think>", 0, 0, id="answered while thinking"),
        pytest.param(GOOD.removesuffix("</answer>"), 0, 0, id="cut off"),
        pytest.param(GOOD.removesuffix("</answer>").replace("[3]", "</answer>"), 0, 0, id="closed while thinking"),
    ],
)
def test_accuracy_on_a_positive(completion, strict, exact):
    assert [accuracy_reward(completion, POSITIVE, MATCHER, cap) for cap in (2, None)] == [strict, exact]


def test_accuracy_on_a_negative_is_the_verdict_alone():
    completions = [format_answer("Hm.", False, []), format_answer("Hm.", False, SENTENCES), yes(FREE), "Perhaps."]
    assert [accuracy_reward(text, NEGATIVE, MATCHER) for text in completions] == [1, 1, 0, 0]


def test_the_cap_never_denies_the_gold_answer():
    record = POSITIVE | {"evidence": SENTENCES[:3]}
    assert [accuracy_reward(yes(*SENTENCES[:count]), record, MATCHER) for count in (3, 4)] == [2, -1]


@pytest.mark.parametrize(
    "thought, exact, strict",
    [
        pytest.param("[3] lets dogs travel free.", 0.1, 0.1, id="one sentence"),
        pytest.param("[1-3] cover the ferry, tickets and dogs.", 0.3, 0.3, id="a short span"),
        pytest.param("[3]-[7] are about dogs and bicycles.", 0.5, 0, id="[3]-[7] is five sentences"),
        pytest.param("[1-10] are about the ferry.", 1, 0, id="one span for everything"),
        pytest.param("".join(f"[{n}]" for n in range(1, 11)), 1, 0, id="bare tags"),
        pytest.param(" ".join(f"[{n}] looks fine to me." for n in range(1, 11)), 1, 0, id="the same filler for each"),
        pytest.param("[1-999] are about the ferry.", 0, 0, id="a span beyond the end"),
        pytest.param("[1-999999999] are about the ferry. " * 1000, 0, 0, id="spans too long to list"),
        pytest.param("The ferry was built in [2010].", 0, 0, id="a year"),
        pytest.param("[0] and [7-3] are about the ferry.", 0, 0, id="no such sentences"),
    ],
)
def test_coverage(thought, exact, strict):
    completion = format_answer(thought, False, [])
    assert [coverage_reward(completion, SENTENCES, kind) for kind in (False, True)] == [exact, strict]


@pytest.mark.parametrize("text", ["{} Judgment: no", "<think>Hm.</think>{}", "<think>Hm.</think><answer>{}</answer>"])
def test_only_citations_inside_think_count(text):
    assert coverage_reward(text.format("[3] lets dogs travel free."), SENTENCES, strict=False) == 0


PIECES = ["<think>", "</think>", "<answer>", "</answer>", "Judgment: yes\n", "Judgment: no\n", "Evidence: ", '["', '"]']
PIECES += ['", "', "[3]", "[1-10]", "[1-999999999]", "[2]-[4]", " dogs travel free ", *SENTENCES[:4], PAYS, GOOD]
pieces = st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=20).map("".join)
answers = st.builds(format_answer, pieces, st.booleans(), st.lists(st.sampled_from(SENTENCES) | pieces, max_size=4))


@seeded
@given(pieces | answers, st.sampled_from([POSITIVE, NEGATIVE]))
def test_rewards_are_bounded_and_strict_never_pays_more(completion, record):
    strict, exact = Rewards()(completion, record), Rewards(strict=False)(completion, record)
    assert strict["format"] in (0, 1) and {strict["accuracy"], exact["accuracy"]} <= {-1, 0, 1, 1.5, 2}
    assert 0 <= strict["strict_coverage"] <= strict["coverage"] <= 1
    assert -1 <= strict["reward"] <= exact["reward"] <= 4


@seeded
@given(answers)
def test_a_weight_of_zero_hides_no_figure(completion):
    full, ablated = Rewards()(completion, POSITIVE), Rewards(1, 0, 0)(completion, POSITIVE)
    assert ablated == full | {"reward": full["format"]}
