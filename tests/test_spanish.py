"""The Spanish alterations, the set builder, the classifier and its study. The encoder is tiny and really trains."""

import json
import shutil
from collections import Counter
from dataclasses import asdict, replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscd.core.errors import DscdError
from dscd.core.files import write_jsonl
from dscd.core.resources import resource
from dscd.pairs.alterations import alterations, other_amount
from dscd.pairs.alterations_spanish import SPANISH
from dscd.pairs.headline_set import build
from dscd.pairs.window import stretches, window
from dscd.reading.spanish import Article

TOWNS = str.split("León Lugo Vigo Soria Jaén Cádiz Burgos Huelva Toledo Cuenca Teruel Zamora Murcia Bilbao Gijón")
GOODS = str.split("trenes libros barcos pinos olivos redes sillas mesas coches motos grúas focos tubos cables bancos")
ARTICLES = [
    Article(f"{town} {verb} {count}{goods} hoy", f"Llueve. {town} {verb} {count}{goods} usados. Van *NUMBER* días.")
    for town, goods, count, verb in zip(TOWNS, GOODS, ["", "40 ", ""] * 5, ["compra", "dona", "dona"] * 5, strict=True)
]


def altered(sentence):
    return {one.kind: one.text for one in alterations(sentence, "es")}


@pytest.mark.parametrize(
    "sentence, kind, expected",
    [
        ("El juez se lo entregó en Bogotá.", "negation", "El juez no se lo entregó en Bogotá."),
        ("El club no ha pagado la multa.", "negation", "El club ha pagado la multa."),
        ("El club pagó la deuda y cerró el caso.", "negation", "El club no pagó la deuda."),
        ("Los bancos redujeron sus comisiones.", "antonym", "Los bancos aumentaron sus comisiones."),
        ("Las pruebas son falsas.", "antonym", "Las pruebas son verdaderas."),
        ("La ministra asistió al acto.", "antonym", "La ministra faltó al acto."),
        ("El Betis venció al Celta.", "antonym", "El Betis perdió ante el Celta."),
        ("El alcalde se compromete a subir los precios.", "antonym", "El alcalde se compromete a bajar los precios."),
        ("La obra costó 80 millones.", "numeric", "La obra costó 40 millones."),
        ("La feria abrirá el 9 de mayo.", "numeric", "La feria abrirá el 7 de mayo."),
        ("El juez ha denunciado a la ministra.", "structural", "La ministra ha denunciado al juez."),
        ("Ana Ruiz sustituirá al presidente en mayo.", "structural", "El presidente sustituirá a Ana Ruiz en mayo."),
    ],
)
def test_alterations_are_grammatical(sentence, kind, expected):
    assert altered(sentence)[kind] == expected


@pytest.mark.parametrize(
    "sentence, kind",
    [
        ("El club podría pagar la multa.", "negation"),  # both can be true
        ("Algunos socios pagaron la cuota.", "negation"),
        ("El club pagará la multa si pierde.", "negation"),
        ("El club no pagó ninguna multa.", "negation"),  # needs its "no"
        ("Ruiz no juega por una lesión.", "negation"),
        ("El club confirmó que habrá partido.", "antonym"),  # "desmintió que haya"
        ("La casa es grande.", "antonym"),  # pequeño or pequeña?
        ("La obra costó más de 80 millones.", "numeric"),
        ("El curso admite a jóvenes de 12 a 17 años.", "numeric"),
        ("Los vecinos denunciaron a Ana Ruiz.", "structural"),  # the verb would not agree
        ("Ana Ruiz viajó a Lima en mayo.", "structural"),
    ],
)
def test_alterations_that_would_be_wrong_or_harmless(sentence, kind):
    assert kind not in altered(sentence)


@settings(derandomize=True, max_examples=50)
@given(st.integers(2000, 10**9), st.sampled_from(".,"), st.booleans())
def test_thousands_keep_their_mark(value, mark, up):
    written = [f"{number:_.0f}".replace("_", mark) for number in (value, value * 2 if up else value / 2)]
    assert other_amount(written[0], SPANISH, up) == written[1]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.sampled_from(["Llueve.", "hoy", "mucho", "Nieva."]), max_size=60),
    st.integers(0, 60),
    st.integers(2, 20),
)
def test_the_window_fits_and_finds_a_word_anywhere(words, place, room):
    words.insert(place, "autobuses")
    shown = window(" ".join(words), "Más autobuses", room, lambda word: 1)
    assert "autobuses" in shown and len(shown.split()) <= room
    numbered = [str(k) for k in range(len(words))]
    assert set(" ".join(stretches(" ".join(numbered), room, lambda word: 1)).split()) == set(numbered)


@pytest.mark.parametrize("from_body, seed", [(False, 0), (False, 1), (True, 2)])
def test_a_built_set_gives_no_label_away(from_body, seed):
    train, test = build(ARTICLES + ARTICLES[:4], from_body, seed).values()
    towns = [{town for pair in pairs for town in TOWNS if town in pair.headline + pair.body} for pairs in (train, test)]
    assert not towns[0] & towns[1] and towns[0] | towns[1] == set(TOWNS)
    for pairs in (train, test):
        assert {pair.type for pair in pairs} == {None, "negation", "antonym", "numeric"}
        bodies = [Counter(p.body for p in pairs if p.label == label) for label in {pair.label for pair in pairs}]
        assert bodies == [bodies[0]] * 3
        for pair in pairs:
            assert "NUMBER" not in pair.body and not pair.headline.endswith(".")
            assert (pair.headline.split()[0] in pair.body) == (pair.label != "unrelated")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The settings for a BERT of random weights whose tokens are words."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    from dscd.pairs.classifier import Settings

    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "no", "compra", "vende", "llueve", *GOODS]
    BertTokenizer(vocab={word: k for k, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.2, "hidden_dropout_prob": 0.02, "attention_probs_dropout_prob": 0.02}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **sizes)).save_pretrained(folder)
    return Settings(str(folder), max_length=24, batch_size=8, learning_rate=5e-3, epochs=25)


# The label is in the body alone, so a model that does not read it cannot learn.
LABELS = {"compra": "compatible", "vende": "contradiction"}
LESSONS = {
    (f"León {verb} {goods}.", f"León compra {goods}"): LABELS[verb] for verb, goods in product(LABELS, GOODS[:12])
}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    from dscd.pairs.classifier import save, train

    save(train(list(LESSONS), list(LESSONS.values()), tiny), folder := tmp_path_factory.mktemp("classifier"))
    return folder


def test_it_learns_and_searches_long_texts(trained):
    from dscd.engines.classifier import ClassifierComparer

    rain = ("Llueve " + "y llueve " * 7 + "más. ") * 100
    pairs = [(f"{rain}León {verb} tubos.", "León compra tubos") for verb in LABELS]
    pairs.append(("León vende tubos.", f"{rain[:300]}. León compra tubos"))
    agrees, differs, long_second, empty = ClassifierComparer(trained).compare([*pairs, ("", "")])
    assert (agrees.label, agrees.type, differs.label) == ("compatible", None, "contradiction")
    assert agrees.score < 0.5 < differs.score and "vende" in differs.explanation
    assert long_second.label == "contradiction" and 0 <= empty.score <= 1


def test_kept_states_change_nothing(tiny):
    from dscd.pairs.classifier import train, untrained

    frozen, states = replace(tiny, frozen=1, epochs=3), {}
    pairs = [(body + " Llueve." * (k % 3), headline) for k, (body, headline) in enumerate(LESSONS)]
    plain, cached = (train(pairs, list(LESSONS.values()), frozen, kept) for kept in (None, states))
    assert len(states) == len(pairs)
    assert cached.predict(pairs, states) == pytest.approx(plain.predict(pairs), abs=1e-5)
    before = untrained(plain.labels, frozen).model.state_dict()
    changed = {name for name, weight in plain.model.state_dict().items() if not weight.equal(before[name])}
    assert any("layer.1." in name for name in changed) and not any("layer.0." in n or "embed" in n for n in changed)


@pytest.mark.parametrize(
    "file, old, new, complaint",
    [
        ("classifier.json", '"version": 1', '"version": 2', "format version 2"),
        ("classifier.json", "true", "false", "not written to its end"),
        ("classifier.json", "{", "", "is damaged"),
        ("config.json", "compatible", "negation", "tells apart negation"),
        ("model.safetensors", None, None, "cannot load"),
        ("tokenizer.json", None, None, "cannot load"),
    ],
)
def test_a_wrong_folder_is_named(trained, tmp_path, file, old, new, complaint):
    from dscd.engines.classifier import ClassifierComparer

    path = shutil.copytree(trained, tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    with pytest.raises(DscdError, match=complaint):
        ClassifierComparer(path.parent)


def test_saving_leaves_other_files_alone(trained, tmp_path):
    from dscd.pairs.classifier import load, save

    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(DscdError, match="holds other files"):
        save(load(trained), tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_run_is_made_again_only_when_it_would_differ(tiny, tmp_path):
    from dscd.studies.spanish_runs import Runs

    train, test = build(ARTICLES).values()
    quick, stamps = replace(tiny, epochs=1), []
    for chosen, pairs in [(quick, train), (quick, train), (quick, train[1:]), (replace(quick, seed=1), train[1:])]:
        assert len(Runs(tmp_path, chosen)("run", pairs, {"news": test})["news"]) == len(test)
        stamps.append((tmp_path / "run.json").stat().st_ino)
    assert stamps[0] == stamps[1] != stamps[2] != stamps[3]


@pytest.mark.slow
def test_the_study_leaves_a_classifier_for_the_command(tiny, tmp_path, dscd_command):
    import papermill

    write_jsonl(tmp_path / "news.jsonl", map(asdict, ARTICLES))
    labels = {"compra": "entailment", "vende": "contradiction", "dona": "neutral"}
    lines = [f"León compra {goods}.\tLeón {verb} {goods}.\t{labels[verb]}\n" for goods, verb in product(GOODS, labels)]
    (tmp_path / "xnli.tsv").write_text("".join(lines), encoding="utf-8")
    parameters = asdict(replace(tiny, epochs=1, frozen=1)) | {"news": "news.jsonl", "xnli": "xnli.tsv", "output": "out"}
    papermill.execute_notebook(
        resource("nbs/studies/spanish.ipynb"), None, parameters, cwd=tmp_path, progress_bar=False
    )
    results = json.loads((tmp_path / "out/results.json").read_bytes())
    assert set(results["published"]) | {"two classes, headline only"} <= set(results["measured"])
    assert results["measured"]["XNLI to XNLI"]["n"] == 6 and "Scaled run" in (tmp_path / "out/results.md").read_text()
    done = dscd_command(
        "compare", "León vende tubos.", "León compra tubos", "--model", "out/classifier", "--format", "json"
    )
    assert 0 < json.loads(done.stdout)["score"] < 1, done.stderr
