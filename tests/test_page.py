"""The HTML page and the notebook view, in headless Chromium. The reports are built here: no model runs."""

import base64
import json
import os
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from itertools import count

import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from dscd.core.answer import format_answer
from dscd.core.page import render_page
from dscd.core.page_text import marked
from dscd.core.report import Finding, Report, Trace
from dscd.reading.text import parse

FILLER = "\n\n".join(f"Room {n} has a desk and a view of the yard. It is cleaned on weekdays." for n in range(30))
POLICY = parse(
    f"# Travel policy\n\nSubmit receipts within **30\ndays**.\n\n{FILLER}\n\n- Receipts are due within 10 days.\n"
    "- Receipts are never needed.\n\nThe free bus costs $5 or $6.\n\n| Plan | Price |\n|-|-|\n| Basic | $5 |",
    "policy.md",
    markdown=True,
)
FAQ = parse("# Questions\n\nYou have 60 days to submit receipts.", "faq.md", markdown=True)


def finding(score, kind, why, *clashes, together=False):
    "Each clash is a document, and the words to mark in it."
    evidence, marks = [], []
    for document, words in clashes:
        start = document.text.index(words)
        [sentence] = (each for each in document.sentences if each.start <= start < each.end)
        evidence.append(replace(sentence, path=document.path) if together else sentence)
        marks.append(((start, start + len(words)),))
    return Finding(score, tuple(evidence), kind, why, tuple(marks))


REPORT = Report(
    "policy.md",
    (
        finding(0.97, "numeric", "30 days against 10 days", (POLICY, "30\ndays"), (POLICY, "10 days")),
        finding(0.8, "negation", "one is negated", (POLICY, "Submit"), (POLICY, "never")),
        finding(0.6, None, None, (POLICY, "free")),
    ),
    0.97,
    document=POLICY,
)
ACROSS = finding(0.99, "numeric", "60 against 30", (FAQ, "60 days"), (POLICY, "30\ndays"), together=True)
FOLDER = [
    Report("fine.md", score=0.1, document=parse("Nothing else is said here.", "fine.md")),
    Report("scan.pdf", error="a scan without text"),
    Report("faq.md", (ACROSS,), 0.99, document=FAQ),
    Report("policy.md", document=POLICY),
]


def reasoned(reasoning, document=POLICY):
    plain = tuple(sentence.plain for sentence in document.sentences)
    return Trace(tuple(range(len(plain))), plain, format_answer(reasoning, True, plain[:2]))


class Browser:
    "Chromium, with the few things that a reader does."

    def __init__(self, driver, folder):
        self.driver, self.folder, self.numbers = driver, folder, count()

    def open(self, html, width=1200, scheme="light", media="screen", scripts=True):
        path = self.folder / f"{next(self.numbers)}.html"
        path.write_text(html, encoding="utf-8")
        send = self.driver.execute_cdp_cmd
        send(
            "Emulation.setDeviceMetricsOverride",
            {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False},
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        send("Emulation.setEmulatedMedia", {"media": media, "features": features})
        send("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.driver.get("about:blank")
        self.requests(), self.driver.get_log("browser")
        self.driver.get(path.as_uri())
        return path.as_uri()

    def requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        return [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        "Of the elements that are displayed."
        shown = f"[...document.querySelectorAll({selector!r})].filter(e => e.checkVisibility())"
        return self.value(f"{shown}.map(e => e.innerText.replace(/\\s+/g, ' ').trim())")

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def reading(self):
        "The highlighted sentence that has the focus, if it is in sight."
        return self.value("""(() => {
            const mark = document.activeElement.closest(".hit")?.querySelector("mark"), box = mark?.getClientRects()[0];
            return box && mark.contains(document.elementFromPoint(box.x + 2, box.y + 8)) ? mark.innerText : null;
        })()""")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not chromedriver:
        pytest.skip("needs chromium and chromedriver on PATH (Debian: apt-get install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", *["no-sandbox"] * as_root]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:  # a path, so nothing is downloaded
        yield Browser(driver, tmp_path_factory.mktemp("pages"))


THIRTY, TEN, NEVER = "Submit receipts within 30 days.", "Receipts are due within 10 days.", "Receipts are never needed."
BUS, SIXTY = "The free bus costs $5 or $6.", "You have 60 days to submit receipts."


def test_page_shows_the_findings_and_requests_nothing(browser):
    address = browser.open(render_page([replace(REPORT, findings=REPORT.findings[::-1])]))
    assert browser.texts("mark") == [THIRTY, TEN, NEVER, BUS]
    assert browser.texts("mark b") == ["Submit", "30 days", "10 days", "never", "free"]
    assert browser.texts(".score") == ["score 0.97", "score 0.80", "score 0.60"]
    assert [url for url in browser.requests() if not url.startswith("data:")] == [address]
    assert browser.driver.get_log("browser") == []


def test_policy_stops_a_script_that_is_not_the_page_s_own(browser):
    browser.open(render_page([REPORT]).replace("<main>", "<main><script>window.ran = true</script>"))
    assert browser.value("[window.ran, window.dscdListening]") == [None, True]


@pytest.mark.parametrize("notebook", [False, True])
def test_text_stays_text(browser, notebook):
    raw = (
        "\"'></title></style></script><img src=x onerror=window.ran=1><script>window.ran=1</script> &lt; \u202e \udce9"
    )
    shown = raw.replace("\u202e", r"\u202e").replace("\udce9", r"\udce9")
    sentences = tuple(replace(sentence, plain=raw, path=raw) for sentence in FAQ.sentences)
    document = replace(FAQ, sentences=sentences, language=raw)
    traces = (reasoned(f"[1] {raw}", FAQ), replace(reasoned(raw, FAQ), error=raw))
    report = Report(raw, (Finding(0.9, sentences, raw, raw),), error=raw, traces=traces, document=document)
    pages = [render_page([report]), render_page([report, Report("b", reasoning=raw)], [(raw, raw)])]
    for page in ['<meta charset="utf-8">' + report._repr_html_()] if notebook else pages:
        browser.open(page)
        assert browser.value("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 1]
        for selector in (".sheet h2", "mark", "blockquote p", ".why", ".cause", ".said"):
            assert shown in browser.find(selector).get_attribute("textContent"), selector


@settings(derandomize=True, deadline=None)
@given(st.text("ab <>&/;"), st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=2).map(sorted).map(tuple)))
def test_marks_never_change_the_text(plain, spans):
    parser, pieces = HTMLParser(), []
    parser.handle_data = pieces.append
    parser.feed(marked(plain, spans))
    parser.close()
    assert "".join(pieces) == plain


def test_keys_walk_through_the_findings(browser):
    browser.open(render_page([REPORT]))
    walk = [("n", THIRTY, 1), ("o", TEN, 1), (Keys.ENTER, THIRTY, 1), ("n", THIRTY, 2), ("o", NEVER, 2), ("n", BUS, 3)]
    for key, sentence, number in [*walk, ("o", BUS, 3), ("n", THIRTY, 1), ("p", BUS, 3), ("p", THIRTY, 2)]:
        browser.press(key)
        assert (browser.reading(), browser.find(".card.current").get_attribute("value")) == (sentence, str(number))
    assert browser.value("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    browser.driver.back()
    assert browser.reading() == BUS


def test_map_leads_to_its_finding(browser):
    browser.open(render_page([REPORT]))
    for tick, sentence in [('[data-finding="3"] .tick', BUS), ('[data-finding="1"] .tick:last-child', TEN)]:
        ActionChains(browser.driver).move_to_element(browser.find(tick)).click().perform()
        assert browser.reading() == sentence


@pytest.mark.parametrize("scripts", [True, False])
def test_links_lead_between_documents_and_back(browser, scripts):
    browser.open(render_page(FOLDER, [("logo.png", "not a document")]), scripts=scripts)
    assert browser.texts("tbody tr") == [
        "faq.md 1 finding 0.99",
        "policy.md 1 finding 0.99",
        "scan.pdf Not checked a scan without text",
        "fine.md Nothing found 0.10",
        "logo.png Skipped not a document",
    ]
    assert bool(browser.texts(".keys")) == scripts and "Nothing else is said" not in browser.driver.page_source
    browser.press(Keys.TAB, Keys.ENTER)
    assert browser.texts("h2") == ["faq.md"]
    browser.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert browser.reading() == SIXTY
    browser.press(Keys.ENTER)
    assert (browser.texts("h2"), browser.reading()) == (["policy.md"], THIRTY)
    browser.press(Keys.ENTER)
    assert (browser.texts("h2"), browser.reading()) == (["faq.md"], SIXTY)
    browser.find(".back").click()
    assert browser.texts("h2, header .result") == ["1 finding in 2 of 3 documents", "1 not checked", "1 skipped"]


def test_without_a_document_the_evidence_is_quoted(browser):
    browser.open(render_page([replace(REPORT, document=None)]))
    assert browser.texts("blockquote p") == [THIRTY, TEN, THIRTY, NEVER, BUS]
    browser.press("n", "n", "o")
    assert browser.value("document.activeElement.nextElementSibling.innerText") == NEVER


def test_reasoning_links_to_what_it_covered(browser):
    sentences = len(POLICY.sentences)
    trace = reasoned(f"[2] gives 30 days for receipts. [3-62] are fine. [{sentences + 1}] is no sentence.")
    browser.open(render_page([replace(REPORT, traces=(trace,))]))
    assert f"cites 61 of {sentences} sentences, 1 with a remark" in browser.find(".reasoning").text
    assert (len(browser.texts(".text .uncited")), browser.texts(".said a")) == (sentences - 61, ["[2]", "[3-62]"])
    browser.find(".said a").click()
    assert THIRTY in browser.value("document.activeElement.innerText")


COLOURS = """[...document.querySelectorAll(".dscd *")]
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
    .map(e => {
        let under = e;
        while (getComputedStyle(under).backgroundColor == "rgba(0, 0, 0, 0)") under = under.parentElement;
        return [getComputedStyle(e).color, getComputedStyle(under).backgroundColor];
    })"""


def luminance(colour):
    "As WCAG 2 defines it."
    parts = [int(part) / 255 for part in colour[4:-1].split(",")]
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize(
    ("scheme", "media", "dark"), [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)]
)
def test_all_text_has_contrast(browser, scheme, media, dark):
    report = replace(REPORT, traces=(reasoned("[3] is a room."),))
    browser.open(render_page([report, *FOLDER[:2]], [("a.png", "an image")]), scheme=scheme, media=media)
    colours = browser.value(COLOURS)
    browser.press("n")
    for ink, ground in {*map(tuple, colours + browser.value(COLOURS))}:
        low, high = sorted(map(luminance, (ink, ground)))
        assert (high + 0.05) / (low + 0.05) >= 4.5, (ink, ground)
    assert (luminance(browser.value("getComputedStyle(document.querySelector('.text')).backgroundColor")) < 0.1) == dark


def test_print_has_every_document_and_every_answer(browser):
    traces = (reasoned("Once."), reasoned("The second vote says so too."))
    browser.open(render_page([*FOLDER[:3], replace(REPORT, traces=traces)]), media="")
    with pypdfium2.PdfDocument(base64.b64decode(browser.driver.print_page())) as pages:
        printed = " ".join(word for page in pages for word in page.get_textpage().get_text_range().split())
    for words in ("a scan without text", "Questions", "Room 29", "The second vote says so too."):
        assert words in printed
    assert "All documents" not in printed and "other sentence" not in printed


def test_phone_needs_no_scrolling_sideways(browser):
    long = Report("folder/" + "name" * 40, error="x" * 200)
    browser.open(render_page([*FOLDER[:3], REPORT, long]), width=340)
    for key in "ino":
        browser.press(key)
        assert browser.value("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    assert browser.reading() == THIRTY


def test_a_thousand_documents_show_one_at_a_time(browser):
    report = Report("", (Finding(0.9, FAQ.sentences),), document=FAQ)
    browser.open(render_page([replace(report, path=f"{n}.md") for n in range(1000)]))
    browser.press("p")
    assert browser.texts("h2") == ["999.md"]
    browser.press("i")
    assert len(browser.texts("tbody tr")) == 1000


def test_a_long_document_keeps_the_current_finding_in_sight(browser):
    first = FAQ.sentences[1]
    sentences = tuple(replace(first, start=n, block=n // 5, plain=f"{n} {'word ' * 19}") for n in range(5000))
    findings = tuple(Finding(0.9, (sentences[25 * n], sentences[-1 - 25 * n])) for n in range(100))
    browser.open(render_page([Report("long.md", findings, document=replace(FAQ, sentences=sentences))]))
    browser.press("p", "o")
    assert browser.reading().startswith("2524 ")
    card = browser.value("document.querySelector('.card.current').getBoundingClientRect().toJSON()")
    assert 0 <= card["top"] < card["bottom"] <= 800


def test_two_views_in_a_notebook_keep_to_themselves(browser):
    host = (
        '<meta charset="utf-8"><div id="host"><h2>Mine</h2><p class="note card"><mark>too</mark><a href="#">a</a></div>'
    )
    styles = """[...document.querySelectorAll("body, #host *")].map(e => getComputedStyle(e))
        .map(s => [s.color, s.backgroundColor, s.font, s.margin, s.padding, s.border, s.colorScheme])"""
    browser.open(host)
    before = browser.value(styles)
    address = browser.open(host + REPORT._repr_html_() + REPORT._repr_html_())
    assert browser.value(styles) == before
    assert browser.value("document.querySelector('svg a')") is None  # JupyterLab shows an error for one
    browser.press("n")
    assert browser.texts(".current") == []
    browser.find(".dscd + .dscd blockquote a").click()
    browser.press("n", "o")
    assert browser.reading() == NEVER and browser.texts("#host + .dscd .current") == []
    assert browser.driver.current_url == address
