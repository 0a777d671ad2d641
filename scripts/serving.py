"""Starts `ridge serve` on loopback and talks to it, for the tests and the scripts. Standard library only."""

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PATIENCE = 120  # seconds before a wait is called a hang


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the awaited condition never held")
        time.sleep(0.02)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def check_no_sanitizer_report(stderr: str) -> None:
    """A server outlives a worker that a sanitizer has ended, so exit statuses alone would miss the report."""
    if report := re.search(r"^.*(ERROR: \w+Sanitizer|: runtime error: )", stderr, re.MULTILINE):
        raise RuntimeError(stderr[report.start() :][:8000])


def footprint(pid: int) -> str:
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return f"{resident / 1e6:9.1f} MB {len(os.listdir(f'/proc/{pid}/fd')):4} fds"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Server:
    """For a `with` block, at whose end the server must drain and exit with `status`, with no sanitizer's report."""

    def __init__(
        self,
        ridge: Path,
        model: object,
        *args: object,
        env: dict[str, str] | None = None,
        ready: bool = True,
        status: int = 0,
    ) -> None:
        self.status = status
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name) / "log"
        usual = ["--port", "0", "--cache-dir", f"{self.folder.name}/cache"]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [ridge, "serve", *([str(model)] if model else []), *usual, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"RIDGE_API_KEY": ""} | (env or {}),
                start_new_session=True,
            )
        assert self.process.stdout
        with self.process.stdout as output:
            self.url = output.readline().removeprefix("Listening on ").strip()
        if not self.url:
            self.process.wait()
            raise RuntimeError(self.log())
        self.port = int(self.url.rpartition(":")[2])
        if ready:
            wait_until(lambda: self.process.poll() is not None or " is ready on " in self.log() or not model)
            if self.process.poll() is not None:
                raise RuntimeError(self.log())

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.process.terminate()
                if self.process.wait(PATIENCE) != self.status:
                    raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log()[-8000:]}")
        finally:
            self.process.kill()
            self.process.wait()
            with self.folder:
                check_no_sanitizer_report(self.log())

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def send(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> http.client.HTTPConnection:
        """Sends a request, a POST if it has a body (bytes, or a value for JSON), and leaves the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers or {})
        return connection

    def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> Reply:
        connection = self.send(path, body, headers, method)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def json(self, path: str, body: object = None) -> Any:
        """The reply to a request that must succeed."""
        reply = self.request(path, body)
        if reply.status != 200:
            raise RuntimeError(f"{path}: {reply.status} {reply.body!r}")
        return reply.json()

    def instances(self) -> Any:
        return self.json("/status")["instances"]

    def instance(self) -> Any:
        return self.instances()[0]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds the worker still."""
        pid = self.instance()["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def together(self, ask: Callable[["Server", Any], Any], items: Sequence[Any]) -> list[Any]:
        """Asks once for each item. The worker finds all the requests at once, so they overlap whatever the timing."""
        with ThreadPoolExecutor(len(items)) as pool:
            with self.paused():
                replies = pool.map(lambda item: ask(self, item), items)
                wait_until(lambda: self.instance()["active"] == len(items))
            return list(replies)

    def longest_pause(self, work: Callable[[], object]) -> float:
        """The most seconds between two tokens of a stream, while `work` runs."""
        body = {"prompt": "Count.", "max_tokens": 10_000, "ignore_eos": True, "stream": True, "return_token_ids": True}
        connection = self.send("/v1/completions", body)
        stream = events(connection.getresponse())
        next(stream)
        times = [time.perf_counter()]
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            for _ in stream:
                times.append(time.perf_counter())
                if working.done():
                    break
            working.result()
        connection.close()
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the samples of this name whose labels hold `label`."""
        lines = self.request("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)
