"""An OpenAI-style chat server on loopback that answers as a test tells it to.

    with scripted_server(lambda body: "No." if "shop" in prompt_of(body) else Fault(500)) as server:
        chat = open_chat("any-model", base_url=server.url, cache=False)

The script gets each request's JSON body, on the request's own thread, and returns a string, a `Say`, a `Fault` or
`HANG_UP`. `server.bodies`, `server.headers` and `server.paths` list what arrived, retries included.
"""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    """A completion. Tokens are counted as words."""

    content: str | None
    reasoning: str | None = None  # sent as `reasoning_content`
    finish: str = "stop"  # "length" is a reply that was cut off
    model: str | None = None  # the name to report, if not the one asked for
    prompt_tokens: int | None = None


@dataclass
class Fault:
    """Any other response. A dict or bytes is the whole body. By default the client may retry at once."""

    status: int
    body: str | dict | bytes = "scripted fault"
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})


HANG_UP = object()  # close the connection without a word


def prompt_of(body):
    return body["messages"][-1]["content"]


def completion(say, body):
    message = {"role": "assistant", "content": say.content}
    if say.reasoning is not None:
        message["reasoning_content"] = say.reasoning
    read = len(prompt_of(body).split()) if say.prompt_tokens is None else say.prompt_tokens
    written = len(f"{say.reasoning or ''} {say.content or ''}".split())
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": say.model or body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": say.finish}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.paths.append(self.path)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        answer = self.server.script(body) if self.path.endswith("/v1/chat/completions") else Fault(404)
        if isinstance(answer, str):
            answer = Say(answer)
        if isinstance(answer, Say):
            self.send(200, completion(answer, body), {})
        elif answer is not HANG_UP:
            content = {"error": {"message": answer.body}} if isinstance(answer.body, str) else answer.body
            self.send(answer.status, content, answer.headers)

    def send(self, status, content, headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):  # the client timed out or was killed
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json", "Content-Length": len(content)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def scripted_server(script):
    """Serves `script` until the block ends. `server.script` may be replaced meanwhile."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.bodies, server.headers, server.paths = script, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
