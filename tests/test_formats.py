"""PDF, Word, HTML and corpora, built as their usual programs build them, and the limits on size."""

import csv
import io
import json
import random
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import docx
import pypdfium2
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from reportlab.lib.styles import ParagraphStyle, getSampleStyleSheet
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import BaseDocTemplate, Frame, PageTemplate, Paragraph, Table

from dscd.core.errors import DscdError
from dscd.reading.inputs import Input, inputs, read

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

PROSE = [
    "Dr. Núñez opened the café in St. Louis on Jan. 4, 2019, after a two-year search.",
    "“We never close,” she told Reuters.",
    "The coffee costs €3.50 a cup.",
    "Maria Gonzalez of the New York City Council visits it about 12 times a month.",
]
TABLE = [["Plan", "Price", "Notes"], ["Basic", "$5", "For one person, who pays by the month"], ["Team", "", "Ask us"]]
ROWS = ["Plan: Basic; Price: $5; Notes: For one person, who pays by the month", "Plan: Team; Notes: Ask us"]


def sentences(form, data):
    document, end = Input("a", form, data).document(), 0
    for sentence in document.sentences:
        assert end <= sentence.start < sentence.end
        assert sentence.text == document.text[sentence.start : (end := sentence.end)] == sentence.text.strip()
    return document.sentences


def plains(form, data):
    return [sentence.plain for sentence in sentences(form, data)]


def typeset(repeats=1, columns=1, alignment=0):
    """A PDF with a running header and footer, whose text flows through columns and pages."""

    def margins(canvas, template):
        canvas.setFont("Helvetica", 8)
        canvas.drawString(72, 810, "Café handbook. Do not distribute.")
        canvas.drawString(72, 30, "Revised in 2024")
        canvas.drawRightString(520, 30, f"Page {template.page}")

    width, saved = 450 / columns, io.BytesIO()
    frames = [Frame(72 + width * column, 72, width, 690) for column in range(columns)]
    body = ParagraphStyle("body", fontSize=11, leading=14, spaceAfter=8, alignment=alignment)
    story = [Paragraph("Café news", getSampleStyleSheet()["Heading1"])]
    story += [Paragraph(" ".join(PROSE), body) for _ in range(repeats)]
    if columns == 1:
        story.append(Table([[Paragraph(cell, body) for cell in row] for row in TABLE], colWidths=110))
    BaseDocTemplate(saved, pageTemplates=[PageTemplate(frames=frames, onPage=margins)]).build(story)
    return saved.getvalue()


def drawn(*pages, **options):
    """A PDF whose pages are lists of lines, of (x, y, text) and of pictures that fill the page."""
    canvas = Canvas(saved := io.BytesIO(), **options)
    for page in pages:
        for row, item in enumerate(page):
            if isinstance(item, Image.Image):
                canvas.drawImage(ImageReader(item), 0, 0, 595, 842)
            else:
                canvas.drawString(*((72, 750 - 14 * row, item) if isinstance(item, str) else item))
        canvas.showPage()
    canvas.save()
    return saved.getvalue()


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def test_every_format_gives_the_same_sentences():
    word = docx.Document()
    word.sections[0].header.paragraphs[0].text = "Café handbook"
    word.add_heading("Café news")
    for _ in range(20):
        word.add_paragraph(" ".join(PROSE))
    for cell, text in zip(word.add_table(3, 3)._cells, sum(TABLE, []), strict=True):
        cell.text = text
    rows = "".join("<tr><td>" + "<td>".join(row) for row in TABLE)
    page = "<h1>Café news</h1>" + f"<p>{textwrap.fill(' '.join(PROSE), 25)}\n" * 20 + f"<table>{rows}</table>"
    expected = [("heading", "Café news"), *[("prose", text) for text in PROSE * 20], *[("row", row) for row in ROWS]]
    files = [("pdf", typeset(20)), ("word", saved(word))]
    files += [("html", page.replace("\n", "\r\n").encode(code)) for code in ["utf-8", "utf-8-sig", "utf-16", "cp1252"]]
    for form, data in files:
        assert [(sentence.kind, sentence.plain) for sentence in sentences(form, data)] == expected, form


@pytest.mark.parametrize(("columns", "alignment"), [(2, 0), (2, 4), (3, 4)])
def test_pdf_columns_are_read_in_order(columns, alignment):
    found = sentences("pdf", typeset(40, columns, alignment))
    assert [sentence.plain for sentence in found] == ["Café news", *PROSE * 40]
    pages = [sentence.page for sentence in found]
    assert pages == sorted(pages) and pages[0] == 1 < pages[-1]


def test_pdf_paragraph_that_opens_every_page_is_no_header():
    page = [*textwrap.wrap(PROSE[0], 40), (72, 400, PROSE[2])]
    assert plains("pdf", drawn(page, page, page)) == [PROSE[0], PROSE[2]] * 3


def test_pdf_columns_that_are_drawn_across_the_page():
    lines = textwrap.wrap(" ".join(PROSE * 2), 36)
    half = (len(lines) + 1) // 2
    page = [(72 + 240 * (at // half), 750 - 14 * (at % half), line) for at, line in enumerate(lines)]
    assert plains("pdf", drawn(sorted(page, key=lambda item: (-item[1], item[0])))) == PROSE * 2


def test_pdf_sentence_over_a_page_break():
    first = [(72, 810, "Terms of sale"), (72, 80, "Our well-"), (72, 66, "known shop gives a re-"), (290, 30, "- 1 -")]
    second = [(72, 810, "Terms of sale"), "fund on request. Keep the box.", (290, 30, "- 2 -")]
    assert [(sentence.page, sentence.text) for sentence in sentences("pdf", drawn(first, second))] == [
        (1, "Our well-known shop gives a refund on request."),
        (2, "Keep the box."),
    ]


@pytest.mark.parametrize(
    "line", ["Delivery takes {} days.", "The shop is open.", "Deposit in euros: {}0", "It lasts {} years", "Months: {}"]
)
def test_pdf_body_text_is_no_header(line):
    texts = [line.format(number) for number in (1, 2, 3)]
    pages = [[(72, 770, text), (72, 400, f"This is the {name} part.")] for text, name in zip(texts, "ABC", strict=True)]
    assert plains("pdf", drawn(*pages))[::2] == texts


@pytest.mark.parametrize(("line", "kept"), [("The fee is 30 euros.", 1), ("Acme, all rights reserved.", 0)])
@pytest.mark.parametrize("y", [800, 30])
def test_pdf_sentence_in_the_margin_of_every_page_is_read_once(line, kept, y):
    found = plains("pdf", drawn([(72, y, line), (72, 400, "You have")], [(72, y, line), (72, 400, "two days.")]))
    assert found.count(line) == kept and "You have two days." in found


def test_pdf_bare_number_at_the_foot_may_be_a_value():
    assert "4500" in plains("pdf", drawn([(72, 400, "Total due:"), (72, 100, "4500")]))


def test_pdf_pages_of_an_extract_keep_their_high_numbers():
    assert plains("pdf", drawn(["You have", (290, 30, "41")], ["two days.", (290, 30, "42")])) == ["You have two days."]


def test_pdf_line_numbers_are_dropped():
    lines = enumerate(textwrap.wrap(" ".join(PROSE * 3), 60), 1)
    page = [item for at, line in lines for item in [(40, 770 - 24 * at, str(at)), (90, 770 - 24 * at, line)]]
    assert plains("pdf", drawn(page)) == PROSE * 3


def test_pdf_covers_and_charts_are_no_scans():
    cover, chart = (Image.new("L", (1190, 1684), 255) for _ in range(2))
    ImageDraw.Draw(cover).text((200, 800), "Annual Report 2024", font_size=80)
    draw = ImageDraw.Draw(chart)
    draw.text((300, 200), "Revenue by month, in thousands", font_size=40)
    for bar in range(24):
        draw.rectangle((120 + bar * 40, 1200 - 30 * bar, 140 + bar * 40, 1300), fill=80)
    assert plains("pdf", drawn([cover], ["The shop is open."], [chart])) == ["The shop is open."]


def test_pdf_scan_with_a_border_and_a_stamp_is_an_error():
    with pypdfium2.PdfDocument(typeset(3)) as original:
        scan = original[0].render(scale=2).to_pil()
    canvas = Canvas(file := io.BytesIO())
    canvas.drawImage(ImageReader(scan), 72, 72, 450, 640)
    canvas.drawString(72, 750, "Exhibit A")
    canvas.save()
    with pytest.raises(DscdError, match="scan without text on page 1"):
        plains("pdf", file.getvalue())


def test_pdf_on_its_side_with_a_watermark():
    canvas = Canvas(file := io.BytesIO())
    canvas.rotate(90)
    for row, line in enumerate(textwrap.wrap(" ".join(PROSE), 50)):
        canvas.drawString(72, -100 - 14 * row, line)
    canvas.rotate(-45)
    canvas.setFontSize(60)
    canvas.drawString(300, 0, "DRAFT")
    canvas.save()
    assert plains("pdf", file.getvalue()) == PROSE


def test_pdf_scans_are_errors_and_photographs_are_not():
    with pypdfium2.PdfDocument(drawn(["The shop is closed."])) as original:
        scan = original[0].render(scale=2).to_pil().rotate(1, fillcolor="white")
    photograph = Image.frombytes("L", (30, 40), random.Random(0).randbytes(1200))
    with pytest.raises(DscdError, match="no text; if it is a scan"):
        plains("pdf", drawn([scan]))
    with pytest.raises(DscdError, match="scan without text on page 2, 3;"):
        plains("pdf", drawn(["The shop is open."], [scan], [scan, (72, 30, "Signed copy, file 0042")]))
    assert plains("pdf", drawn([photograph], [], ["The shop is open."])) == ["The shop is open."]


def test_pdf_refusals():
    with pytest.raises(DscdError, match="encrypted"):
        plains("pdf", drawn(["The shop is open."], encrypt="secret"))
    with pytest.raises(DscdError, match="5,001 pages"):
        plains("pdf", drawn(*[[]] * 5001))


@settings(seeded, max_examples=100)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([72, 90, 150, 300]),
            st.sampled_from([810, 700, 686, 672, 640, 30]),
            st.sampled_from(
                ["The shop is", "open.", "re-", "fund", "1.", "7", "•", "Price", "$5", "and so on, and on"]
            ),
        ),
        max_size=20,
    )
)
def test_pdf_of_any_layout_loses_no_word(items):
    assert "zebra" in " ".join(plains("pdf", drawn([*items[::2], (72, 400, "A zebra ran.")], items[1::2])))


NAMES = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:mc="urn:mc" xmlns:v="urn:v"'


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def tag(name, *content):
    return f"<w:{name}>{''.join(content)}</w:{name}>"


def p(text):
    return tag("p", run(text))


def row(*cells):
    return tag("tr", *(tag("tc", cell if cell.startswith("<") else p(cell)) for cell in cells))


def field(code, result):
    begin, separate, end = (f'<w:r><w:fldChar w:fldCharType="{step}"/></w:r>' for step in ("begin", "separate", "end"))
    return begin + code + separate + result + end


def word_file(*body, footnote=""):
    document = docx.Document()
    document.styles.add_style("Secret", 2).font.hidden = True
    document.element.body[:0] = list(parse_xml(f"<w:body {NAMES}>{''.join(body)}</w:body>"))
    notes = f'<w:footnotes {NAMES}><w:footnote w:id="1">{footnote}</w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes.encode(), document.part.package)
    document.part.relate_to(part, docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES)
    return saved(document)


BOX = tag("txbxContent", p("It is boxed."))
CODE = tag("r", tag("instrText", "IF"))
WORD_CASES = {
    "tracked": (tag("p", run("Pay "), tag("del", tag("r", tag("delText", "5"))), tag("ins", run("4."))), ["Pay 4."]),
    "moved": (tag("p", tag("moveFrom", run("Old.")), tag("moveTo", run("New."))), ["New."]),
    "joined": (tag("p", tag("pPr", tag("rPr", "<w:del/>")), run("It is ")) + p("Open."), ["It is Open."]),
    "hidden": (tag("p", run("No. ", "<w:vanish/>"), run("Yes.", '<w:strike w:val="0"/>')), ["Yes."]),
    "hidden by style": (tag("p", run("No. ", '<w:rStyle w:val="Secret"/>'), run("Yes.")), ["Yes."]),
    "control": (tag("sdt", tag("sdtContent", tag("p", tag("hyperlink", run("Ask us."))))), ["Ask us."]),
    "field": (tag("p", run("See "), field(CODE + field(CODE, run("inner")), run("page 3."))), ["See page 3."]),
    "raised": (tag("p", run("It is $5"), run("1", '<w:vertAlign w:val="superscript"/>')), ["It is $5¹"]),
    "box": (
        tag("p", tag("r", f"<mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback>"), run("It is not.")),
        ["It is not.", "It is boxed."],
    ),
    "deleted row": (
        tag("tbl", row("Term", "12 months"), tag("tr", tag("trPr", "<w:del/>"), tag("tc", p("Old")))),
        ["Term: 12 months"],
    ),
    "merged": (
        tag("tbl", row("Plan", "Price"), row("Basic", "$5"), row(tag("tcPr", "<w:vMerge/>") + "<w:p/>", "$50")),
        ["Plan: Basic; Price: $5", "Plan: Basic; Price: $50"],
    ),
    "side by side": (tag("tbl", row("It is open.", "It is shut.")), ["It is open.", "It is shut."]),
    "no header": (
        tag("tbl", row("Delivery", "It is free"), row("Cost", "It is $5")),
        ["Delivery: It is free", "Cost: It is $5"],
    ),
    "nested": (
        tag("tbl", row("It is out. It is far.", tag("tbl", row("Term", "12 months")) + "<w:p/>")),
        ["It is out.", "It is far.", "Term: 12 months"],
    ),
}


@pytest.mark.parametrize("case", WORD_CASES)
def test_word(case):
    body, expected = WORD_CASES[case]
    assert plains("word", word_file(body)) == expected


def test_word_paragraphs_are_counted_without_empty_ones_and_notes():
    noted = tag("p", run("Pay."), '<w:r><w:footnoteReference w:id="1"/></w:r>', run(" Go."))
    found = sentences("word", word_file(p("One."), "<w:p/>", noted, p("Three."), footnote=p("By card.")))
    assert [(s.paragraph, s.plain) for s in found] == [
        (1, "One."),
        (2, "Pay."),
        (2, "Go."),
        (2, "By card."),
        (3, "Three."),
    ]


def archive(xml, claimed=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("word/document.xml", xml)
        packed.infolist()[0].file_size = claimed or len(xml)
    return file.getvalue()


@pytest.mark.parametrize(
    ("xml", "claimed", "cause"),
    [
        ("<a/>", 2 * 10**8, "limit of 100 MB"),
        ("<a/>", 5 * 10**9, "limit of 1,000 MB"),
        (f"<w:document {NAMES}>{p('It is cut.')}</w:document>", 50, "damaged"),
        (f'<!DOCTYPE a [<!ENTITY e "x">]><w:document {NAMES}>{p("&e;")}</w:document>', None, "document type"),
        (f"<w:document {NAMES}><w:p>", None, "damaged"),
        (f"<w:document {NAMES}><w:p><w:r><w:drawing/></w:r></w:p></w:document>", None, "only pictures"),
        (f"<w:document {NAMES}>{p('Read.')}<w:altChunk/></w:document>", None, "embedded file"),
        ("<workbook/>", None, "not a Word file"),
        ("<p/>" * (5 * 10**6 + 1), None, "limit of 5,000,000 tags"),
    ],
    ids=range(9),
)
def test_word_refusals(xml, claimed, cause):
    with pytest.raises(DscdError, match=f"^a: .*{cause}"):
        plains("word", archive(xml, claimed))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<p>Fish&nbsp;&amp;&#32;chips cost &pound5 at AT&T &lt;here&gt;.", ["Fish & chips cost £5 at AT&T <here>."]),
        ("<p>The shop\nOpens\n\nLate.<p>Un<b>like</b> us", ["The shop Opens Late.", "Unlike us"]),
        ("<p>Price: $5<br>Term: 3 days</p>", ["Price: $5", "Term: 3 days"]),
        ("<head><title>No.</title><style>p{}</style><p>Call <code>a.Run</code>.<pre>No.</pre>", ["Call a.Run."]),
        ("<ul><li hidden>No.<ul><li>No.</ul><li>Yes.</ul><template><p>No.</template>", ["Yes."]),
        ("<div hidden><div>No.</div>No.</div><nav>Yes.<p>And <s>no</s> yes.", ["Yes.", "And yes."]),
        ('<script src="a.js"/><p>This is read in XHTML.</p>', ["This is read in XHTML."]),
        ('<p>It is $5<sup><a href="#n">1</a></sup> for 2 m<sup>2</sup>.', ["It is $5 for 2 m²."]),
        (
            "<!--[if gte mso 9]><xml><o:Author>No</o:Author></xml><![endif]--><p class=MsoListParagraph>"
            "<![if !supportLists]><span style='mso-list:Ignore'>1<span>&nbsp;</span></span><![endif]>Pay.<o:p></o:p>",
            ["Pay."],
        ),
        (
            "<table><caption>Fees</caption><tr><th>Plan<th>Price<tr><td rowspan=2>Basic<td>$5<tr><td>$50</table>",
            ["Fees", "Plan: Basic; Price: $5", "Plan: Basic; Price: $50"],
        ),
        ("<table><tr><td>Menu<td><h1>Fees</h1><p>Pay. Then go.</table>", ["Menu", "Fees", "Pay.", "Then go."]),
        ("<font>" * 2000 + "<p>One<p>Two", ["One", "Two"]),
        ("<p>We are open.</p><script>count()</script>", ["We are open."]),
        ('<div class="headerlinks"><h1>Fees<a class="headerlink">#</a></h1></div>', ["Fees"]),
    ],
    ids=range(14),
)
def test_html(source, expected):
    assert plains("html", source.encode()) == expected


def test_html_evidence_is_in_the_source():
    source = "<p>One.\r\n<b>It is &euro;5.</b></p>\r\n<!-- dscd: ignore -->\r\n<p>It is free.</p>\r\n<p>Last.</p>"
    found = [(sentence.line, sentence.text) for sentence in sentences("html", source.encode())]
    assert found == [(1, "One."), (2, "<b>It is &euro;5.</b>"), (5, "Last.")]


@pytest.mark.parametrize(
    "source",
    [
        "<noscript>Turn it on to see this page.</noscript><div id=root></div><script src=a.js></script>",
        "<p>Please enable JavaScript to use this site.</p><script>start()</script>",
        "<p>Loading.</p><script>start()</script>",
        "<frameset><frame src=a.html></frameset>",
        "<pre>The shop is open.</pre>",
        "<title>Shop<p>The shop is open.",
        "<p>The shop is open.<!-- to do <p>The shop is closed.",
    ],
)
def test_html_whose_text_cannot_be_had_is_an_error(source):
    with pytest.raises(DscdError, match="scripts or frames|only pictures or code|never closed"):
        plains("html", source.encode())


TAGS = ["p", "b", "li", "ul", "h1", "table", "tr", "td", "th", "td colspan=2", "td rowspan=2", "caption", "br", "sup"]
SCRAPS = [
    "It is open.",
    "año 😀",
    " ",
    "\r\n",
    "\x7f",
    "&amp;",
    "&#10;",
    "&#x1;",
    "&",
    "<",
    "<!-- a -->",
    "<?a>",
    "</>",
]
soup = st.lists(
    st.sampled_from([*SCRAPS, *(f"<{name}>" for name in TAGS), *(f"</{name}>" for name in TAGS)]), max_size=30
)


@seeded
@given(soup, soup)
def test_html_of_any_shape_keeps_its_order_and_its_words(before, after):
    source = "".join([*before, " The zebra is here. ", *after])
    assert "zebra" in " ".join(plains("html", source.encode()))


TEXTS = ['It costs €5; "pay", or\tgo.\nThe café is open.', "word " * 40_000 + "end"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_as_spreadsheets_save_it(tmp_path, encoding, delimiter):
    rows = [["Id", " Body "], [1, TEXTS[0]], ["", ""], [2, TEXTS[1]]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    (path := tmp_path / "A.CSV").write_bytes(text.getvalue().encode(encoding))
    assert [(found.path, found.record, found.data.decode()) for found in inputs(path, "body")] == [
        (f"{path}:2", 2, TEXTS[0]),
        (f"{path}:5", 5, TEXTS[1]),
    ]


def test_a_broken_record_stops_no_other(tmp_path):
    lines = [
        "[1]",
        '{"text": 3}',
        "{",
        "[" * 10**5,
        json.dumps({"text": "a" * (10**7 + 1)}),
        '{"text": "Yes \\ud800."}',
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    *broken, last = inputs(path)
    causes = ["not a JSON object", "not a string", "not valid JSON", "not valid JSON", "limit of 10 MB"]
    for found, cause in zip(broken, causes, strict=True):
        with pytest.raises(DscdError, match=f"a.jsonl:{found.record}: .*{cause}"):
            found.document()
    assert last.document().text == "Yes \ufffd."


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", "\n", "no records"),
        ("a.csv", "", "no records"),
        ("a.csv", "id,text\n", "no records"),
        ("a.csv", "id,body\n1,Yes", "no field 'text' (its fields: 'id', 'body')"),
        ("a.csv", "text,text\nYes,No", "2 columns are named"),
    ],
)
def test_corpus_refusals(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    [found] = inputs(tmp_path / name)
    assert found.error.startswith(cause)


@pytest.mark.parametrize("text", ['{"body": "Yes."}\n{"body": "No."}', "id;body\n1;Yes.\n2;No."])
def test_standard_input_with_a_field_is_a_corpus(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert [found.data for found in inputs(Path("-"), "body")] == [b"Yes.", b"No."]


@pytest.mark.parametrize(
    ("suffix", "limit"), [(".md", 10), (".html", 50), (".pdf", 200), (".docx", 200), (".csv", 200)]
)
def test_large_files_are_refused(tmp_path, suffix, limit):
    with open(path := tmp_path / f"a{suffix}", "wb") as file:
        file.truncate(limit * 10**6 + 1)
    with pytest.raises(DscdError, match=f"larger than the limit of {limit} MB"):
        read(path)


def test_getting_the_bytes_imports_no_parser(tmp_path):
    (tmp_path / "a.pdf").write_bytes(typeset())
    (tmp_path / "a.csv").write_text("text\nYes.")
    code = (
        "import sys, pathlib; from dscd.reading.inputs import inputs;"
        "print(*(found.form for name in ['a.pdf', 'a.csv'] for found in inputs(pathlib.Path(name))),"
        "*{'pypdfium2', 'lxml', 'turbohtml', 'markdown_it', 'sentencex', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["pdf", "record"]
