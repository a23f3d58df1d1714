"""`dscd data get` against a real server on loopback."""

import argparse
import hashlib
import io
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from dscd.app import data, evaluate
from dscd.core.errors import DscdError
from dscd.reading.corpus import read_corpus
from dscd.reading.download import ARCHIVES, DATA_SETS, blob_id, downloaded, installed
from dscd.reading.rte import RTE_FILES, read_rte
from dscd.reading.spanish import read_es_contradiction, read_inferences
from dscd.stages.sources import locate

CONTENT = json.dumps({"pos": {}, "neg": {"1": {"text": "The shop is open."}}}).encode()
PUBLISHED = DATA_SETS["contradoc"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.tokens.append(self.headers["Authorization"])
        listing = self.path.startswith("/api/")
        fault = self.server.fault if listing == self.server.faulty_listing else None
        if fault == "hang up":
            return
        body = b"<html>Sign in</html>" if fault == "another file" else self.server.files.get(self.path, CONTENT)
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:10] if fault == "cut off" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    "A server whose small file the registry takes for ContraDoc."
    monkeypatch.setenv("DSCD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # as the command does
    monkeypatch.setitem(DATA_SETS, "contradoc", replace(PUBLISHED, files={"ContraDoc.json": blob_id(CONTENT)}))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault = [], None
        server.files, server.tokens, server.faulty_listing = {}, [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get(server, *options, name="contradoc"):
    parser = argparse.ArgumentParser()
    data.add_arguments(parser)
    url = f"http://127.0.0.1:{server.server_port}/"
    return data.run(parser.parse_args(["get", name, "--base-url", url, *map(str, options)]))


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_it_downloads_once_and_evaluate_finds_the_file_by_name(server, tmp_path, capsys):
    with pytest.raises(DscdError, match="run dscd data get contradoc"):
        evaluate.data_file("contradoc")
    assert get(server) == get(server) == 0
    [path] = files_in(tmp_path / "cache")
    assert path.read_bytes() == CONTENT
    assert capsys.readouterr().out == f"{path}\n" * 2
    assert server.requests == [f"/ddhruvkr/CONTRADOC/{PUBLISHED.commit}/ContraDoc.json"]
    assert evaluate.data_file("contradoc") == path


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (404, "HTTP Error 404"),
        (500, "HTTP Error 500"),
        ("hang up", "cannot download"),
        ("cut off", "did not give the published file"),
        ("another file", "did not give the published file"),
    ],
)
def test_a_failed_download_is_one_line_and_leaves_nothing(server, tmp_path, fault, message):
    server.fault = fault
    with pytest.raises(DscdError, match=message) as caught:
        get(server)
    assert "\n" not in str(caught.value)
    assert files_in(tmp_path) == []


def test_the_real_entry_refuses_any_other_content(server, monkeypatch):
    monkeypatch.setitem(DATA_SETS, "contradoc", PUBLISHED)
    with pytest.raises(DscdError, match=f"not {PUBLISHED.files['ContraDoc.json']}"):
        get(server)


def test_a_damaged_copy_in_the_cache_is_refused_and_then_replaced(server, tmp_path):
    get(server)
    [path] = files_in(tmp_path)
    path.write_bytes(CONTENT[:-1])
    with pytest.raises(DscdError, match="has changed"):
        evaluate.data_file("contradoc")
    get(server)
    assert path.read_bytes() == CONTENT


def test_a_named_folder_gets_the_file_and_keeps_the_users_edits(server, tmp_path):
    path = tmp_path / "my data" / "ContraDoc.json"
    get(server, "--output", path.parent)
    assert files_in(tmp_path) == [path]
    path.write_text("my edits")
    with pytest.raises(DscdError, match="is not the published file"):
        get(server, "--output", path.parent)
    assert path.read_text() == "my edits"


def test_a_folder_that_cannot_be_made_is_an_error(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DscdError, match="cannot write"):
        get(server, "--output", tmp_path / "file")


def test_storysumm_gives_each_story_once(server, monkeypatch):
    content = json.dumps(
        {key: {"story": story} for key, story in zip("abc", ["One.", "One.", "Two."], strict=True)}
    ).encode()
    entry = DATA_SETS["storysumm"]
    [file] = entry.files
    monkeypatch.setitem(DATA_SETS, "storysumm", replace(entry, files={file: blob_id(content)}))
    server.files[f"/{entry.repository}/{entry.commit}/{file}"] = content
    get(server, name="storysumm")
    assert {source.id: source.document.text for source in read_corpus(locate("storysumm"))} == {
        "a": "One.",
        "c": "Two.",
    }


def publish(server, splits=(0, 1, 2, 10), column="document_extracted"):
    "Makes the server a hub that holds RepLiQA: two documents a split, five rows a document."
    commit, siblings = "c0" * 20, [{"rfilename": "README.md"}]
    for split in splits:
        ids = [f"{split}{letter}" for letter in "ab" for _ in range(5)]
        table = pyarrow.table({"document_id": ids, column: [f"Report {id}." for id in ids], "question": ["Why?"] * 10})
        parquet.write_table(table, buffer := io.BytesIO())
        name, content = f"data/repliqa_{split}-00000-of-00001.parquet", buffer.getvalue()
        lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
        siblings.append({"rfilename": name, "lfs": lfs})
        server.files[f"/datasets/ServiceNow/repliqa/resolve/{commit}/{name}"] = content
    listing = json.dumps({"id": "ServiceNow/repliqa", "sha": commit, "siblings": siblings}).encode()
    for spelling in ("True", "true"):
        server.files[f"/api/datasets/ServiceNow/repliqa?blobs={spelling}"] = listing


def test_repliqa_gives_each_document_of_two_splits_once_and_sends_no_token(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    publish(server)
    with pytest.raises(DscdError, match="run dscd data get repliqa"):
        locate("repliqa")
    get(server, name="repliqa")
    documents = [(source.id, source.document.text) for source in read_corpus(locate("repliqa"))]
    assert documents == [(id, f"Report {id}.") for id in ("1a", "1b", "2a", "2b")]
    assert server.tokens == [None] * 3


@pytest.mark.parametrize("listing", [True, False])
@pytest.mark.parametrize("fault", [404, "hang up", "cut off", "another file"])
def test_a_failed_download_from_the_hub_leaves_nothing(server, tmp_path, fault, listing):
    publish(server)
    server.fault, server.faulty_listing = fault, listing
    with pytest.raises(DscdError, match="list of files" if listing else "cannot download|not give the published file"):
        get(server, name="repliqa")
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "message"), [({"splits": [1]}, "split repliqa_2"), ({"column": "body"}, "not in the format")]
)
def test_a_changed_layout_on_the_hub_is_named(server, change, message):
    publish(server, **change)
    with pytest.raises(DscdError, match=message):
        get(server, name="repliqa")


def serve(server, monkeypatch, name, content):
    "Makes `content` every published file of a set on GitHub."
    entry = DATA_SETS[name]
    monkeypatch.setitem(DATA_SETS, name, replace(entry, files=dict.fromkeys(entry.files, blob_id(content))))
    server.files |= {f"/{entry.repository}/{entry.commit}/{file}": content for file in entry.files}


def test_rte_gives_the_files_that_the_study_reads(server, monkeypatch):
    serve(server, monkeypatch, "rte", b'<all><pair entailment="NO"><t>Yes.</t><h>No.</h></pair></all>')
    get(server, name="rte")
    assert {path.name for path in downloaded("rte")} == set(RTE_FILES.values())
    assert all(read_rte(path)[0].contradiction for path in downloaded("rte"))


def test_es_contradiction_gives_train_and_then_test(server, monkeypatch):
    record = {
        "headline": "Baja el pan",
        "body": "El pan subió.",
        "label": "Contradiction",
        "label_contradiction": "ant",
    }
    serve(server, monkeypatch, "es-contradiction", json.dumps(record).encode())
    get(server, name="es-contradiction")
    train, test = downloaded("es-contradiction")
    assert "train" in train.name and "test" in test.name
    assert read_es_contradiction(test)[0].headline == "Baja el pan"


def test_xnli_gives_the_spanish_rows_of_each_split(server):
    commit, siblings, splits = "c1" * 20, [], ("train", "validation", "test")
    for name in (
        f"{language}/{split}-00000-of-00001.parquet" for language in ("all_languages", "es") for split in splits
    ):
        table = pyarrow.table({"premise": [name], "hypothesis": ["No llovió."], "label": [2]})
        parquet.write_table(table, buffer := io.BytesIO())
        content = server.files[f"/datasets/facebook/xnli/resolve/{commit}/{name}"] = buffer.getvalue()
        lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
        siblings.append({"rfilename": name, "lfs": lfs})
    listing = json.dumps({"id": "facebook/xnli", "sha": commit, "siblings": siblings}).encode()
    server.files |= {f"/api/datasets/facebook/xnli?blobs={spelling}": listing for spelling in ("True", "true")}
    get(server, name="xnli")
    assert [[(pair.body, pair.label) for pair in read_inferences(path)] for path in downloaded("xnli")] == [
        [(f"es/{split}-00000-of-00001.parquet", "contradiction")] for split in splits
    ]


@pytest.fixture(params=ARCHIVES)
def archive(request, server, monkeypatch, tmp_path_factory):
    "The name of the parser or of WordNet, on a machine without it, and a small archive of it on the server."
    name, top = request.param, tmp_path_factory.mktemp("archive")
    entry, folder = ARCHIVES[name], top / "tree" / ARCHIVES[name].folder
    (folder / "inner").mkdir(parents=True)
    for path in folder / entry.sign, folder / "inner/model", top / "tree/other.py":
        path.write_text("published")
    content = Path(shutil.make_archive(top / "a", "zip" if name == "parser" else "gztar", top / "tree")).read_bytes()
    server.files[f"/{entry.path}"] = content
    monkeypatch.delenv(f"DSCD_{name.upper()}", raising=False)
    monkeypatch.setitem(ARCHIVES, name, replace(entry, sha256=hashlib.sha256(content).hexdigest(), system=top / "none"))
    return name


def test_an_archive_is_unpacked_where_the_engine_looks_and_repaired_without_a_download(server, archive, capsys):
    with pytest.raises(DscdError, match=f"run dscd data get {archive}"):
        installed(archive)
    get(server, name=archive)
    folder = installed(archive)
    assert capsys.readouterr().out == f"{folder}\n"
    (folder / "inner/model").write_text("damaged")
    get(server, name=archive)
    assert (folder / "inner/model").read_text() == "published"
    assert len(server.requests) == 1 and not list(folder.rglob("*.py"))


def test_an_archive_in_a_named_folder_keeps_the_users_edits(server, archive, tmp_path, monkeypatch):
    get(server, "--output", tmp_path / "mine", name=archive)
    monkeypatch.setenv(f"DSCD_{archive.upper()}", str(tmp_path / "mine"))
    (edited := installed(archive) / "inner/model").write_text("my edits")
    with pytest.raises(DscdError, match="is not the published file"):
        get(server, "--output", tmp_path / "mine", name=archive)
    assert edited.read_text() == "my edits"


@pytest.mark.parametrize("fault", [404, "cut off", "another file"])
def test_a_failed_archive_leaves_nothing(server, archive, tmp_path, fault):
    server.fault = fault
    with pytest.raises(DscdError, match="cannot download|not give the published file"):
        get(server, name=archive)
    assert files_in(tmp_path) == []
