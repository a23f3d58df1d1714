"""dscd as other people get it: from a wheel, from a git URL and as a pre-commit hook, away from the checkout."""

import json
import os
import re
import shutil
import socketserver
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from pathlib import Path

import docx
import pytest
import yaml
from reportlab.pdfgen.canvas import Canvas

from dscd.reading.inputs import DOCUMENTS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
BUNDLED = ("nbs/", "examples/", "scripts/deepspeed/", "settings.ini")
LITTER = ["nbs/core/.ipynb_checkpoints/a.ipynb", "nbs/.hypothesis/a", "outputs/smoke/a.jsonl", "my-contract.md"]
CLASH = ["You must submit your receipts within 30 days of your return."]
CLASH += ["Receipts must be submitted within 10 days of your return."]


def run(*command, cwd, code=0, **environment):
    outside = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" and not key.startswith("GIT_")}
    environment = outside | {"DSCD_CACHE": cwd / ".cache"} | environment
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    "The working tree as the one commit of a new repository, then littered as a checkout in use is."
    folder = tmp_path_factory.mktemp("repository")
    run(*GIT, "init", cwd=folder)
    run(*GIT, "--work-tree", ROOT, "add", "--all", cwd=folder)
    run(*GIT, "commit", "--no-verify", "--message", "The working tree", cwd=folder)
    run(*GIT, "checkout", "--", ".", cwd=folder)
    for name in LITTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("Private.")
    run(sys.executable, "-m", "build", "--sdist", "--wheel", cwd=folder)
    return folder


def test_the_wheel_and_the_sdist_hold_the_project_and_nothing_else(repository):
    tracked = set(run(*GIT, "ls-files", "-z", cwd=repository).stdout.split("\0"))
    code, bundle = ({name for name in tracked if name.startswith(start)} for start in ("dscd/", BUNDLED))
    with zipfile.ZipFile(*repository.glob("dist/*.whl")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        [metadata] = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("/METADATA"))
    assert names == code | {f"dscd/_bundle/{name}" for name in bundle}
    assert "Requires-Dist: dscd" not in metadata  # an extra must not look for this name in an index
    with tarfile.open(*repository.glob("dist/*.tar.gz")) as sdist:
        names = {name.split("/", 1)[1] for name in sdist.getnames()} - {"PKG-INFO"}
    assert code | bundle | {"pyproject.toml", "README.md", "LICENSE"} <= names <= tracked


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    yield folder
    shutil.rmtree(folder)


def pip_install(venv, requirement):
    run(venv / "bin/pip", "install", "--no-compile", "-c", ROOT / "scripts/constraints.txt", requirement, cwd=venv)


@pytest.fixture(scope="module", params=["git", "wheel"])
def url(request, repository, venv):
    "Where the dscd in the venv came from. The second install finds the dependencies that the first one brought."
    [wheel] = repository.glob("dist/*.whl")
    url = wheel.as_uri() if request.param == "wheel" else f"git+file://localhost{repository}"  # old pips want a host
    run(venv / "bin/pip", "uninstall", "--yes", "dscd", cwd=venv)
    pip_install(venv, f"dscd @ {url}")
    return url


@pytest.fixture
def listener():
    "Stands in for the hub and for every proxy. Gives the environment that says so, and the callers that it heard."
    heard = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda request, caller, server: heard.append(caller)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxies = ["http_proxy", "https_proxy", "all_proxy"]
        names = ["HF_ENDPOINT", *proxies, *map(str.upper, proxies)]
        environment = dict.fromkeys(names, f"http://127.0.0.1:{server.server_address[1]}")
        yield environment | {"no_proxy": "", "NO_PROXY": "", "HF_HUB_OFFLINE": "0"}, heard
        server.shutdown()


@pytest.fixture(scope="module")
def cached_models(tmp_path_factory):
    run(
        Path(sys.executable).with_name("dscd"),
        "check",
        "--exit-zero",
        ROOT / "examples/travel-policy.md",
        cwd=tmp_path_factory.mktemp("first"),
    )


def write_documents(folder):
    "The same two sentences in each kind of file."
    (folder / "policy.md").write_text("\n\n".join(CLASH))
    (folder / "policy.html").write_text("".join(f"<p>{sentence}</p>\n" for sentence in CLASH))
    pdf, word = Canvas(str(folder / "policy.pdf")), docx.Document()
    for sentence in CLASH:
        pdf.drawString(72, 400, sentence)
        pdf.showPage()
        word.add_paragraph(sentence)
    pdf.save()
    word.save(folder / "policy.docx")
    return sorted(path.name for path in folder.glob("policy.*"))


def test_the_base_install_checks_every_kind_of_file_without_a_network(url, venv, cached_models, listener, tmp_path):
    dscd, names, (offline, heard) = venv / "bin/dscd", write_documents(tmp_path), listener
    done = run(dscd, "check", *names, "--format", "json", cwd=tmp_path, code=1, **offline)
    documents = json.loads(done.stdout)["documents"]
    assert [[quote["text"] for quote in each["findings"][0]["evidence"]] for each in documents] == [CLASH] * 4
    page = run(dscd, "check", *names, "--format", "html", cwd=tmp_path, code=1, **offline).stdout
    assert all(words in page for words in (*names, "Receipts must be submitted"))
    assert heard == []

    no_models = {"HF_HUB_CACHE": tmp_path / "hub", "DSCD_CACHE": tmp_path / "empty"}
    done = run(dscd, "check", "policy.md", cwd=tmp_path, code=2, **offline, **no_models)
    assert "cannot download the model" in done.stderr and len(heard) == 1  # it asks once, and the listener hears it


def test_the_pipeline_needs_its_extra_and_writes_to_the_current_folder(url, venv, tmp_path):
    dscd, [packages] = venv / "bin/dscd", venv.glob("lib/*/site-packages")
    assert 'pip install "dscd[train] @ URL"' in run(dscd, "pipeline", cwd=tmp_path, code=2).stderr

    # The extra's packages are lent by this environment, behind the venv's own. Its link to the checkout is not.
    (lent := packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    try:
        pip_install(venv, f"dscd[notebooks] @ {url}")
        where = run(venv / "bin/python", "-c", "import dscd; print(dscd.__file__)", cwd=tmp_path).stdout
        assert Path(where).is_relative_to(packages)
        done = run(dscd, "pipeline", "--to", "sources", cwd=tmp_path)
    finally:
        lent.unlink()
    assert tmp_path / done.stdout.strip() == tmp_path / "outputs/smoke"
    assert len((tmp_path / "outputs/smoke/sources.jsonl").read_bytes().splitlines()) == 40
    assert list(packages.glob("dscd/**/outputs")) == []


def test_the_hook_checks_documents_and_nothing_else(tmp_path):
    "The manifest's hook under pre-commit itself, but with this environment's dscd in place of another install."
    manifest, pre_commit = ROOT / ".pre-commit-hooks.yaml", [sys.executable, "-m", "pre_commit"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": path, "PRE_COMMIT_HOME": tmp_path / ".pre-commit"}
    [hook] = yaml.safe_load(manifest.read_text())
    assert [suffix for suffix in DOCUMENTS if not re.search(hook["files"], f"a{suffix}")] == []
    config = {"repos": [{"repo": "local", "hooks": [hook | {"language": "system"}]}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(yaml.safe_dump(config))
    names = [*write_documents(tmp_path), "--output=a b.MD", "notes.txt"]
    for name in [*names[-2:], "requirements-dev.txt", "policy.py"]:
        (tmp_path / name).write_text("\n\n".join(CLASH))
    run(*GIT, "init", cwd=tmp_path)
    run(*GIT, "add", "--all", cwd=tmp_path)
    run(*pre_commit, "validate-manifest", manifest, cwd=tmp_path, **environment)
    shown = run(*pre_commit, "run", cwd=tmp_path, code=1, **environment).stdout
    assert sorted(line.split(":")[0] for line in shown.splitlines() if ": contradiction" in line) == sorted(names)
