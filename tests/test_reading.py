"""The reader as a whole: exact offsets for any input, and one result however a document was saved."""

import subprocess
import sys
import textwrap
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.errors import DscdError
from dscd.reading.files import decode
from dscd.reading.inputs import read
from dscd.reading.text import parse

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

PIECES = [
    *["the shop and it", "It is open.", "año", "n\u0303", "😀", "Dr.", "4.2", "1. ", "(a) ", "• ", "well-", "end.The"],
    *["\n", "\n\n", "\r\n", "\r", "\t", " ", "    ", "\xa0", "\xad", "\ufeff", "\x00", "\x0c", "\u2028", "\ud800"],
    *["# ", "> ", "- ", "---", "===", "```", "`", "*", "**", "_", "~~", "\\", "|", "\n|a|b|\n|-|-|\n", "!!! note\n"],
    *["[", "]", "](x)", "![", "[^1]", "<b>", "<br>", "<div>", "<tr>", "<td>", "<!--", "-->", "<http://a.org/%41>"],
    *["&amp;", "&nbsp;", "&#10;", '"', "“", "”", "(", ")", ".", "?", "。"],
]
messy = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join)


def plains(text: str, markdown: bool = False) -> list[str]:
    return [sentence.plain for sentence in parse(text, markdown=markdown).sentences]


@seeded
@given(messy, st.booleans())
def test_sentences_are_ordered_spans(text: str, markdown: bool) -> None:
    end = 0
    for sentence in parse(text, markdown=markdown).sentences:
        assert end <= sentence.start < sentence.end <= len(text)
        end = sentence.end
        assert sentence.text == text[sentence.start : end] == sentence.text.strip()
        above = text[: sentence.start].replace("\r\n", "\n").replace("\r", "\n").split("\n")
        assert (sentence.line, sentence.column) == (len(above), len(above[-1]) + 1)
        assert sentence.plain == " ".join(unicodedata.normalize("NFC", sentence.plain).split()) != ""


@seeded
@given(messy, st.booleans(), st.sampled_from(["\r\n", "\r"]))
def test_line_ends_change_nothing(text: str, markdown: bool, line_end: str) -> None:
    text = text.replace("\r", "")
    assert plains(text.replace("\n", line_end), markdown) == plains(text, markdown)


@seeded
@given(messy, messy)
def test_plain_text_loses_no_word(before: str, after: str) -> None:
    assert "zebra" in " ".join(plains(f"{before} zebra {after}"))


PROSE = [
    "Dr. Núñez opened the café in St. Louis on Jan. 4, 2019, after a two-year search.",
    "“We never close,” she told Reuters.",
    "“The coffee costs €3.50 a cup.",
    "Would you pay more?”",
    "Maria Gonzalez of the New York City Council visits it about 12 times a month.",
    "The visit in 1998 was her first.",
]
PARAGRAPH = " ".join(PROSE)


@pytest.mark.parametrize("markdown", [False, True])
def test_wrapping_changes_nothing(markdown: bool) -> None:
    for width in range(30, 120):
        assert plains("Café news\n\n" + textwrap.fill(PARAGRAPH, width), markdown) == ["Café news", *PROSE], width


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_saving_changes_nothing(tmp_path: Path, encoding: str) -> None:
    text = f"---\r\ntitle: Skipped\r\n---\r\n#\xa0Café\r\n\r\n{PARAGRAPH}\r\n"
    path = tmp_path / "NEWS.MD"
    path.write_bytes(text.encode(encoding))
    document = read(path)
    assert document.text == text
    assert [sentence.plain for sentence in document.sentences] == ["Café", *PROSE]


def test_markdown_may_open_with_a_tag(tmp_path: Path) -> None:
    (path := tmp_path / "a.md").write_text("<html>\n\n# Fees\n\nIt is *free*.")
    assert [sentence.plain for sentence in read(path).sentences] == ["Fees", "It is free."]


def test_an_english_preface_does_not_set_the_language() -> None:
    german = "Der Laden öffnet um neun Uhr und ist sonntags geschlossen. Die Frist beträgt dreißig Tage. "
    assert parse("The shop is open and it is the best. This is the rule.\n\n" + german * 4).language == "de"


def test_decomposed_accents_change_nothing() -> None:
    assert plains(unicodedata.normalize("NFD", PARAGRAPH)) == PROSE


@seeded
@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"])))
def test_utf8_is_never_misread(text: str) -> None:
    assert decode(text.encode(), "a.txt") == text


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("**Sales are final.** [Ask us.](https://a.org 'A. B') Now.", ["Sales are final.", "Ask us.", "Now."]),
        ("Call `fmt.Println` first.\n\n    It is code.\n", ["Call fmt.Println first."]),
        ("One line\\\nand another<br>too.", ["One line and another too."]),
        ("**Price:** $5\n**Term:** 3 days", ["Price: $5", "Term: 3 days"]),
        ("<div>\n<p>It is &quot;free&quot;.</p><p>No fee</p>\n<pre>Code.</pre></div>", ['It is "free".', "No fee"]),
        ("<!-- Not\n\nread. --> Read.\n\n<script>\nno()\n</script>", ["Read."]),
        ("<!-- Never closed.\n\nIt costs $50", ["Never closed.", "It costs $50"]),
        ("A <script> tag is not allowed.", ["A tag is not allowed."]),
        ("> | A | B |\n> |-|-|\n> | x \\| y | One. Two. |", ["A: x | y; B: One. Two."]),
        ("| Only a header. |\n|-|", ["Only a header."]),
        ("+++\ntitle = 'No'\n+++\nYes.", ["Yes."]),
        ("\n---\ntitle: No\n---\nYes.", ["Yes."]),
        ("---\n# A comment\nlast seen: No\n---\nYes.\n\n---\n\nAnd this.", ["Yes.", "And this."]),
        ("---\n\nIt is open.\n\n---\n\nIt is shut.", ["It is open.", "It is shut."]),
        ("---\n# Hours\nIt is open.\n\n---\n", ["Hours", "It is open."]),
        ("!!! note\n\n    Fees are due.", ["Fees are due."]),
        ("> [!NOTE]\n> Fees are due.[^1]\n\n[^1]: Or so we say.", ["Fees are due.", "Or so we say."]),
        ("Pay the fee.[^1]\n\n[^1]: Monthly.", ["Pay the fee.", "Monthly."]),
        ("## 4.2 Late fees ##\n1) Pay\n   - on\n     time", ["Late fees", "Pay", "on time"]),
    ],
)
def test_markdown(source: str, expected: list[str]) -> None:
    assert plains(source, markdown=True) == expected


def test_evidence_takes_in_its_markup() -> None:
    document = parse("- **One.** [Two](a) &amp; `three`.", markdown=True)
    assert [sentence.text for sentence in document.sentences] == ["**One.**", "[Two](a) &amp; `three`."]


def test_one_paragraph_a_line() -> None:
    document = parse(f"Café news\n{PARAGRAPH}\nOpening hours\n{PARAGRAPH}\n• Tea\n• Cake")
    kinds = {sentence.block: sentence.kind for sentence in document.sentences}
    assert list(kinds.values()) == ["heading", "prose", "heading", "prose", "item", "item"]
    assert document.sentences[-1].heading == "Opening hours"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", bytes(range(256)), "not a text file"),
        ("a.md", b"\x01\x02\x03 abc", "not a text file"),
        ("a.PDF", b"<html>Not found</html>", "not a PDF"),
        ("a.docx", b"PK\x03\x04", "not a Word file"),
        ("a.docx", b"\xd0\xcf\x11\xe0", "an old .doc"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "protected by a password"),
        ("report", b"%PDF-1.4\n1 0 obj", "not a PDF, or a damaged one"),
        ("a.ODT", b"PK\x03\x04", r"\.odt files"),
        ("a.xlsx", b"PK\x03\x04", r"\.xlsx files .* CSV"),
        ("a.txt", b"{\\rtf1 It is.}", r"\.rtf files"),
    ],
)
def test_other_files_are_refused(tmp_path: Path, name: str, data: bytes, cause: str) -> None:
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DscdError, match=f"{name}: {cause}"):
        read(tmp_path / name)


def test_standard_input_is_markdown_and_needs_no_language_model() -> None:
    code = (
        "import sys, pathlib; from dscd.reading.inputs import read; document = read(pathlib.Path('-'));"
        "print(document, document.sentences[0].plain, 'py3langid' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], input="The *shop* is open.".encode("utf-16"), capture_output=True
    )
    assert result.stdout.decode().strip() == "Document('<stdin>', 1 sentences, en) The shop is open. False"
