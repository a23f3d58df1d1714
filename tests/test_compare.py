"""`dscd compare`. The texts here are model-written."""

import json

import pytest

import dscd
from dscd.app.cli import main

ROOMS = " ".join(f"Room {number} has a view of the garden and a desk." for number in range(100, 160))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give two texts"),
        (["The", "shop", "opens"], "give two texts"),
        (["a", "b", "--pairs", "pairs.jsonl"], "give two texts"),
        (["It is open.", ""], '"b" has no words'),
        (["--pairs", "missing.jsonl"], "missing.jsonl: No such file"),
        (["--pairs", "empty.jsonl"], "holds no pairs"),
        (["a", "b", "--model", "missing"], "not a folder"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").write_text("\n")
    assert main(["compare", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.slow
def test_a_file_of_pairs_keeps_its_order_and_a_bad_line_costs_only_itself(dscd_command):
    lines = [
        {"a": "Returns are accepted within 30 days.", "b": "Returns are accepted within 14 days."},
        {"a": "Le magasin est ouvert le dimanche.", "b": "Le magasin est toujours fermé le dimanche."},
        {"a": "El museo abre los lunes.", "b": "El museo no abre los lunes."},
        {"a": "No hypothesis."},
        {"a": "The course is 5 km long.", "b": "The course is 5,000 metres long."},
        {"a": "The ferry leaves the harbour at dawn.", "b": "Interest rates were cut."},
    ]
    done = dscd_command("compare", "--pairs", "-", "--format", "json", stdin="\n".join(map(json.dumps, lines)))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(result["label"], result["type"]) for result in results] == [
        ("contradiction", "numeric"),
        (None, None),
        ("contradiction", "negation"),
        (None, None),
        ("compatible", None),
        ("unrelated", None),
    ]
    assert results[0]["explanation"] == "30 days against 14 days"
    assert done.returncode == 2 and "-:2: error" in done.stderr and '-:4: error: "b" is missing' in done.stderr


@pytest.mark.slow
def test_long_texts_are_searched_to_their_ends():
    hotel = f"{ROOMS} The pool opens at 7 am."
    assert dscd.compare(hotel, "The pool opens at 9 am.").explanation == "7 am against 9 am"
    assert dscd.compare(hotel, "The hotel has a pool.").label == "compatible"
    assert (
        dscd.compare("The pool opens at 9 am.", f"{'The rooms are quiet. ' * 60}The pool opens at 7 am.").type
        == "numeric"
    )
