"""The offline verifier with the real scorer. test_smoke.py runs the stages themselves."""

import pytest

from dscd.training.records import Draft, Edit
from dscd.training.verifier import NliVerifier

pytestmark = pytest.mark.slow


def test_the_nli_verifier_objects_to_wrong_labels(tmp_path):
    shut, is_open, dogs = "The museum is closed on Mondays.", "The museum is open on Mondays.", "The cafe sells cake."
    both, clean = (Draft.of(f"{shut} {dogs} {last}").lines for last in (is_open, "The garden has a pond."))
    german = Draft.of("Die Mühle steht am Fluss und ist sehr alt. Sie wird nicht mehr benutzt.").lines
    edits = [
        Edit(both, evidence=[is_open, shut]),
        Edit(clean),
        Edit(clean, evidence=[dogs, shut]),
        Edit(both),
        Edit(german),
    ]
    assert NliVerifier(tmp_path / "scores.sqlite")([edit.fields() for edit in edits]) == [
        None,
        None,
        "verifier sees no contradiction",
        "verifier sees a contradiction",
        "verifier cannot read its language",
    ]
