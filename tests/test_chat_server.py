"""The server back end, against a scripted server and a real one, both on loopback."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_server import HANG_UP, Fault, Say, prompt_of, scripted_server

from dscd.core.errors import DscdError
from dscd.models.backends import open_chat
from dscd.models.causal import find_model
from dscd.models.chat import ChatStopped, Reply, Request, Sampling
from dscd.models.server import ServerChat, read_reply

KEY = "sk-made-up-0123456789abcdef"
HELLO = [Request("Hello")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DSCD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("DSCD_API_KEY", raising=False)
    return tmp_path / "cache" / "replies"


@pytest.fixture
def server():
    with scripted_server(lambda body: prompt_of(body).upper()) as server:
        yield server


def in_turn(*answers):
    answers = iter(answers)
    return lambda body: next(answers)


def ask(server, requests=HELLO, **options):
    return open_chat("some-model", server.url, **options).ask(requests, Sampling())


def numbered(count):
    return [Request(f"n{number}") for number in range(count)]


def test_a_request_and_its_reply(server):
    server.script = lambda body: Say("No.", reasoning="It all fits.", model="some-model-0131")
    assert ask(server, [Request("Does it clash?")]) == [Reply("No.", "It all fits.", False, 3, 4, "some-model-0131")]
    [body] = server.bodies
    assert body["messages"] == [{"role": "user", "content": "Does it clash?"}]
    assert [body[name] for name in ("model", "temperature", "top_p", "max_tokens")] == ["some-model", 0.7, 0.9, 4096]


def test_concurrency_is_used_and_bounded_and_replies_keep_their_order(server):
    three, slots = threading.Barrier(3, timeout=60), threading.Semaphore(3)

    def script(body):
        if not slots.acquire(blocking=False):
            return Fault(400, "a fourth request at once")
        three.wait()
        slots.release()
        return prompt_of(body).upper()

    server.script = script
    assert [reply.text for reply in ask(server, numbered(12), concurrency=3)] == [f"N{k}" for k in range(12)]


@pytest.mark.parametrize("fault", [Fault(429), Fault(500), HANG_UP, Fault(200, b"{", {"Content-Length": 99})])
def test_a_passing_fault_is_retried(server, fault):
    server.script = in_turn(fault, "No.")
    assert [(reply.text, reply.error) for reply in ask(server)] == [("No.", None)]


@pytest.mark.parametrize(
    "fault, cause, attempts",
    [
        (Fault(429, "slow down"), "HTTP 429: slow down", 2),
        (Fault(502, b"<html>\nBad gateway"), "HTTP 502: <html> Bad gateway", 2),
        (Fault(400, {"detail": "too long"}), "HTTP 400: too long", 1),
        (Fault(403), "forbidden", 1),
        (HANG_UP, "the connection was dropped", 2),
        (Say(""), "is empty", 1),
        (Say(None, reasoning="Hm."), "is empty", 1),
        (Say("No", finish="content_filter"), "broke off", 1),
        (Say("No.", prompt_tokens=1), "read only 1 tokens", 1),
        (Fault(200, {"choices": []}), "not a chat completion", 1),
    ],
)
def test_a_lasting_fault_fails_one_request_and_is_not_saved(server, cache, fault, cause, attempts):
    chat, requests = ServerChat("m", server.url, cache, retries=1), [Request("a bad one"), Request("good")]
    server.script = lambda body: fault if "bad" in prompt_of(body) else "No."
    bad, good = chat.ask(requests, Sampling())
    assert cause in bad.error and good.error is None and len(server.bodies) == attempts + 1
    server.script = lambda body: "Yes."
    assert [reply.text for reply in chat.ask(requests, Sampling())] == ["Yes.", "No."]


def test_a_silent_server_times_out(server):
    over = threading.Event()
    server.script = lambda body: over.wait(60) and "Late."
    [reply] = ServerChat("m", server.url, timeout=0.3, retries=0).ask(HELLO, Sampling())
    over.set()
    assert "no reply in time" in reply.error


def test_a_reply_that_was_cut_off_says_so_and_is_not_paid_for_twice(server):
    server.script = in_turn(Say(None, reasoning="First, [1]", finish="length"))
    assert ask(server) == ask(server) == [Reply("", "First, [1]", True, 1, 2, "some-model")]


@pytest.mark.parametrize(
    "fault, cause",
    [
        (Fault(401), "DSCD_API_KEY is not set"),
        (Fault(402), "out of credit"),
        (Fault(429, {"error": {"code": "insufficient_quota"}}, {"x-should-retry": "false"}), "out of credit"),
        (Fault(404, "no such model"), "no such model"),
    ],
)
def test_a_stop_sends_no_more_and_keeps_what_was_paid_for(server, fault, cause):
    server.script = in_turn("One.", fault)
    with pytest.raises(ChatStopped, match=cause):
        ask(server, numbered(5), concurrency=1)
    assert len(server.bodies) == 2
    server.script = lambda body: "Later."
    assert [reply.text for reply in ask(server, numbered(5))] == ["One."] + ["Later."] * 4


def test_a_reply_under_way_at_a_stop_is_saved(server, cache):
    both = threading.Barrier(2, timeout=60)

    def script(body):
        both.wait()
        if prompt_of(body) == "n0":
            return Fault(402)
        time.sleep(0.1)
        return "Paid for."

    server.script = script
    with pytest.raises(ChatStopped):
        ask(server, numbered(2))
    assert ["Paid for." in path.read_text() for path in cache.rglob("*.json")] == [True]


def test_a_server_that_is_not_listening_stops_the_job():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(ChatStopped, match="cannot connect"):
            ServerChat("m", f"http://127.0.0.1:{ours.getsockname()[1]}/v1", retries=0).ask(HELLO, Sampling())


def test_saved_replies_follow_run_sampling_model_and_server(server):
    runs = [Request("Hello", run) for run in range(3)]
    assert ask(server, runs + runs) == ask(server, runs) * 2
    assert len(server.bodies) == len({body["seed"] for body in server.bodies}) == 3
    for sampling in Sampling(temperature=0), Sampling(top_p=1), Sampling(max_tokens=9), Sampling(seed=1):
        open_chat("some-model", server.url).ask(HELLO, sampling)
    open_chat("another-model", server.url).ask(HELLO, Sampling())
    open_chat("some-model", server.url.replace("/v1", "/another/v1")).ask(HELLO, Sampling())
    assert len(server.bodies) == 9


def test_saved_replies_are_private_or_absent(server, cache):
    ask(server, cache=False)
    assert not cache.exists()
    ask(server)
    assert [path.stat().st_mode & 0o777 for path in (cache, *cache.rglob("*.json"))] == [0o700, 0o600]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_job_resumes(server, cache, how):
    over = threading.Event()
    server.script = lambda body: "Early." if prompt_of(body) < "n3" else over.wait(300) and HANG_UP
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from dscd.models.backends import open_chat; from dscd.models.chat import Request, Sampling;"
        f"open_chat('some-model', '{server.url}').ask([Request(f'n{{k}}') for k in range(5)], Sampling())"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as job:
        try:
            while job.poll() is None and (len(list(cache.rglob("*.json"))) < 3 or len(server.bodies) < 5):
                time.sleep(0.02)
            job.send_signal(how)
            job.wait(60)  # while two requests still hang
        finally:
            job.kill()
            over.set()
    server.script = lambda body: "Later."
    assert [reply.text for reply in ask(server, numbered(5))] == ["Early."] * 3 + ["Later."] * 2


def test_a_known_window_limits_the_answer_and_refuses_a_long_prompt(server):
    chat = open_chat("m", server.url, context=200)
    short, long = chat.ask([Request("Hello"), Request("word " * 200)], Sampling())
    assert short.error is None and "does not fit" in long.error
    assert [body["max_tokens"] for body in server.bodies] == [chat.room("Hello")]


def test_only_the_named_key_is_sent(server, monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: for-openai\nAuthorization: Bearer for-openai")
    ask(server, cache=False)
    monkeypatch.setenv("DSCD_API_KEY", KEY + "\n")
    ask(server, cache=False)
    assert "for-openai" not in str(server.headers)
    ask(server, cache=False, key_variable="OPENAI_API_KEY")
    assert [sent.get("authorization") for sent in server.headers] == [None, f"Bearer {KEY}", "Bearer for-openai"]


def test_only_the_named_server_gets_the_text(server, monkeypatch):
    with scripted_server(lambda body: "Got it.") as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert type(open_chat("some/model")).__name__ == "LocalChat"
        server.script = lambda body: Fault(307, headers={"Location": other.url + "/chat/completions"})
        with pytest.raises(ChatStopped, match="redirects"):
            ask(server)
    assert len(server.bodies) == 1 and other.bodies == []


ECHO = f"Wrong key {KEY} (sk-m*****cdef) at /path-token-0123/v1"


@pytest.mark.parametrize(
    "answer", [*(Fault(status, ECHO) for status in (400, 401, 404, 500)), Say(KEY, KEY, model=KEY)]
)
def test_an_echoed_key_goes_nowhere(server, cache, monkeypatch, caplog, capfd, answer):
    monkeypatch.setenv("DSCD_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    server.script = lambda body: answer
    chat = open_chat("m", server.url.replace("/v1", "/path-token-0123/v1"))
    try:
        outcome = repr(chat.ask(HELLO, Sampling()))
    except ChatStopped as stop:
        outcome = "".join(traceback.format_exception(stop))
    shown = [outcome, repr(chat), str(chat.describe()), *capfd.readouterr()]
    shown += [path.read_text() for path in cache.rglob("*.json")]
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert not [text for text in shown if "sk-m" in text or "path-token" in text]
    assert "sk-m" not in caplog.text


@pytest.mark.parametrize("shape", ["http://me:{}@{}", "http://{1}?key={0}", "{}@{}", "http://[{}/{}"])
def test_an_address_with_a_key_is_refused_and_not_repeated(server, shape):
    with pytest.raises(DscdError, match="the base URL") as refusal:
        open_chat("m", shape.format(KEY, server.url.removeprefix("http://")))
    assert KEY not in "".join(traceback.format_exception(refusal.value))


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "text", "length", "half \ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text"]), inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES, VALUES, VALUES, VALUES)
def test_any_body_is_a_reply_that_can_be_saved(content, reasoning, finish, count):
    choice = {"message": {"content": content, "reasoning": reasoning}, "finish_reason": finish}
    reply = read_reply(json.dumps({"choices": [choice], "usage": {"completion_tokens": count}}).encode())
    assert reply.error or reply.cut_off or reply.text.strip()
    assert "\ud83d" not in reply.text + reply.reasoning


@pytest.mark.slow
def test_transformers_serve_and_the_local_back_end_agree(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = str(find_model(name).folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    environment, log = os.environ | {"HF_HUB_OFFLINE": "1"}, tmp_path / "serve.log"
    requests = [Request("What is the capital of France?")]
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            for _ in range(1500):
                assert process.poll() is None, log.read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            chat = open_chat(folder, f"http://127.0.0.1:{port}/v1")
            whole, cut = (chat.ask(requests, Sampling(temperature=0, max_tokens=limit))[0] for limit in (40, 3))
        finally:
            process.kill()
    assert whole.error is None and "Paris" in whole.text
    assert (cut.cut_off, cut.tokens) == (True, 3)
    assert chat.ask(requests, Sampling(temperature=0, max_tokens=40)) == [whole]  # with the server gone
    [local] = open_chat(name).ask(requests, Sampling(temperature=0, max_tokens=3))
    assert (local.text, local.prompt_tokens) == (cut.text, cut.prompt_tokens)
