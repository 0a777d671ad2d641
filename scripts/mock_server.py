"""A server with OpenAI's chat API and known delays, on loopback, for checking `ridge bench`. Standard library only."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

BYTES_A_TOKEN = 4
TEMPLATE_TOKENS = 20

Body = dict[str, Any]
Reply = Callable[[Body], Iterable[Body | bytes] | int]  # events or raw bytes to stream, or an HTTP status


def prompt_tokens(body: Body) -> int:
    return TEMPLATE_TOKENS + sum(len(message["content"]) for message in body["messages"]) // BYTES_A_TOKEN


def delta(finish_reason: str | None = None, **members: object) -> Body:
    return {"choices": [{"index": 0, "delta": members, "finish_reason": finish_reason}]}


def ending(body: Body, generated: int, cached: int = 0) -> Iterator[Body | bytes]:
    yield delta("length" if generated == body["max_tokens"] else "stop")
    counts = {"prompt_tokens": prompt_tokens(body), "completion_tokens": generated}
    yield {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}
    yield b"data: [DONE]\n\n"


def paced(first: float = 0, gap: float = 0) -> Reply:
    """Opens the turn at once, and then sends token i at first + i * gap seconds."""

    def reply(body: Body) -> Iterator[Body | bytes]:
        start = time.monotonic()
        yield delta(role="assistant", content="")
        for i in range(body["max_tokens"]):
            time.sleep(max(0, start + first + i * gap - time.monotonic()))
            yield delta(content="word")
        yield from ending(body, body["max_tokens"])

    return reply


class Handler(BaseHTTPRequestHandler):
    server: "MockServer"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, value: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self) -> None:
        self.answer(200, {"data": [{"id": "/home/someone/models/mock.gguf", "max_model_len": 4096}]})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"authorization": self.headers["Authorization"]})
        events = self.server.reply(body)
        if isinstance(events, int):
            self.answer(events, {"error": {"message": "no room in /home/someone/cache"}})
            return
        self.send_response(200)
        self.end_headers()
        for event in events:
            self.wfile.write(event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode())


class MockServer(ThreadingHTTPServer):
    """For a `with` block. `reply` may be changed at any time."""

    request_queue_size = 64

    def __init__(self, reply: Reply) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.reply = reply
        self.requests: list[Body] = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """A client that gives up hangs up."""

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
