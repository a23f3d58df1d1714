"""Properties of the answer parser, of citations, and of placing quotes and parts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.answer import Answer, format_answer, parse_answer
from dscd.core.citations import cited, coverage, strict_coverage, strictly_cited
from dscd.engines.llm_parts import must_meet, parts
from dscd.engines.llm_quotes import locate, pairings
from dscd.reading.text import parse

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

SHOP = ["The shop opens at 7.", "Bread is baked at dawn.", "The shop sells no cake.", "The shop opens at 9."]
PIECES = ["<think>", "</think>", "<answer>", "</answer>", "Judgment: ", "Evidence: ", "yes", "no", "```", "**", "..."]
PIECES += [*"[]\"'“”,-\\\n {}", "[1]", "[2-3]", "[1]-[4]", "[0]", "[2010]", "[1-999999999]", r"\ud800", *SHOP]
scraps = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=25).map("".join)


@seeded
@given(scraps)
def test_any_reply_is_read_and_rewards_stay_in_bounds(reply):
    answer = parse_answer(reply)
    assert answer.verdict is not None or not answer.strict
    assert all(quote.encode().strip() for quote in answer.quotes)
    assert 0 <= strict_coverage(reply, SHOP) <= coverage(reply, len(SHOP)) <= 1
    assert strictly_cited(reply, SHOP) <= cited(reply, len(SHOP)) <= {1, 2, 3, 4}


@seeded
@given(scraps.filter(str.strip), st.booleans(), st.lists(scraps.map(str.strip).filter(bool), unique=True, max_size=4))
def test_a_formatted_answer_reads_back_whatever_it_holds(reasoning, verdict, quotes):
    answer = parse_answer(format_answer(reasoning, verdict, quotes))
    assert (answer.verdict, answer.quotes, answer.strict) == (verdict, tuple(quotes), True)
    assert "<" in reasoning or answer.reasoning == reasoning.strip()


@seeded
@given(scraps.filter(str.strip), st.booleans())
def test_text_outside_the_tags_breaks_the_format_and_earns_nothing(extra, verdict):
    kept = format_answer("[1] opens early.", verdict, SHOP[:1])
    assert parse_answer(kept + extra) == Answer(verdict, (SHOP[0],), "[1] opens early.", strict=False)
    assert not parse_answer(extra + kept).strict


@seeded
@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14), st.sampled_from(["[{}-{}]", "[{}]-[{}]"]))))
def test_citations_equal_a_plain_count(spans):
    text = " then ".join(form.format(first, last) for first, last, form in spans)
    real = [(first, last) for first, last, _ in spans if first > 0 and last <= 10]
    assert cited(text, 10) == {n for n in range(1, 11) if any(first <= n <= last for first, last in real)}


@seeded
@given(
    st.lists(st.sampled_from(" ".join(SHOP).replace(".", "").split()), max_size=6), st.sampled_from([" ", ". ", "\n"])
)
def test_the_same_words_after_every_tag_earn_nothing(words, separator):
    filler = " ".join(word for word in words if not word.isdigit())
    assert strict_coverage(separator.join(f"[{number}] {filler}" for number in range(1, 5)), SHOP) == 0


@pytest.mark.parametrize(
    "loop",
    ["[", '"', " ", "\n", "9", "[1]", "[1-999999999]", "[1] shop ", "<think>", "</think>\n<think>", "Judgment: "]
    + ["Evidence:\n", 'Evidence: ["', "Evidence: [[", '" a ', "\\", "**"],
)
def test_a_model_stuck_in_a_loop_is_read_like_any_other(loop):
    for opening in ("", "Evidence: ", 'Evidence: ["'):
        reply = opening + loop * 5000
        assert parse_answer(reply).verdict is None
        assert coverage(reply, 4) <= 0.25 and strict_coverage(reply, SHOP) <= 0.25


@seeded
@given(st.lists(scraps, max_size=4))
def test_findings_hold_every_placed_sentence_and_no_other(quotes):
    places = [locate(quote, SHOP) for quote in quotes]
    pairs = pairings(places, SHOP)
    assert {place for pair in pairs for place in pair} == {place for group in places for place in group} <= {0, 1, 2, 3}
    assert all(pair == tuple(sorted(set(pair))) and len(pair) <= 2 for pair in pairs)


@seeded
@given(st.lists(st.text("ab1 ,.'\"-", max_size=12).map(lambda text: f"It {text}"), min_size=1, max_size=5), st.data())
def test_a_sentence_quoted_with_its_tag_is_found(sentences, data):
    place = data.draw(st.integers(0, len(sentences) - 1))
    assert locate(f"[{place + 1}] {sentences[place]}", sentences) == [place]


@settings(seeded, max_examples=30)
@given(st.lists(st.sampled_from(SHOP), min_size=2, max_size=40), st.integers(2, 20))
def test_parts_fit_and_leave_out_no_sentence_or_pair(sentences, room):
    document = parse(" ".join(sentences))
    found = parts(document, lambda part: len(part) <= room)
    assert all(len(part) <= room and list(part) == sorted(set(part)) for part in found)
    assert set().union(*found) == set(range(len(document.sentences)))
    assert all(any(i in part and j in part for part in found) for i, j in must_meet(document))
