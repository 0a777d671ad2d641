#!/usr/bin/env python3
"""Times replies with drafts off and on: an edited file, fresh prose, and prose for 16 requests at once.

    scripts/bench_drafts.py model.gguf --peer path/to/llama-server

The servers take turns, so that a machine's changing load falls on all alike. The peer runs the same GGUF with
`--spec-type ngram-simple`, on the edited file. Further options, such as --device and --quant, go to Ridge.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import PATIENCE, Server, wait_until

EDIT = '''Rename the attribute `items` to `stock` everywhere in this file. Reply with the whole file and nothing else.

```python
class Inventory:
    """Counts the goods in one warehouse."""

    def __init__(self, name, capacity=1000):
        self.name = name
        self.capacity = capacity
        self.items = {}

    def add(self, code, amount):
        if amount <= 0:
            raise ValueError(f"cannot add {amount} of {code}")
        if self.total() + amount > self.capacity:
            raise OverflowError(f"{self.name} has no room for {amount} more")
        self.items[code] = self.items.get(code, 0) + amount

    def remove(self, code, amount):
        left = self.items.get(code, 0) - amount
        if left < 0:
            raise KeyError(f"{self.name} is short of {-left} {code}")
        self.items[code] = left

    def total(self):
        return sum(self.items.values())

    def report(self, threshold=5):
        lines = [f"Warehouse {self.name}: {self.total()} of {self.capacity}"]
        for code, amount in sorted(self.items.items()):
            warning = " (running low)" if amount < threshold else ""
            lines.append(f"  {code:<12}{amount:>6}{warning}")
        return "\\n".join(lines)
```'''
TOPICS = "tides bees glaciers bread bridges comets deserts clocks forests salt maps owls rivers silk trains volcanoes"
ESSAYS = [f"Write a long essay about {topic}." for topic in TOPICS.split()]


def ask(url: str, prompt: str, temperature: float, max_tokens: int) -> Any:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature, "max_tokens": max_tokens}
    data = json.dumps(body | {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}).encode()
    request = urllib.request.Request(url + "/v1/chat/completions", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=10 * PATIENCE) as response:
        return json.load(response)


def answers_health(url: str) -> bool:
    try:
        with urllib.request.urlopen(url + "/health", timeout=PATIENCE):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def start_peer(args: argparse.Namespace) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    load = ["-m", args.model, "-t", args.threads, "-c", 1024, "-np", 1, "--spec-type", "ngram-simple", "--port", port]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([args.peer, *map(str, load)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            wait_until(lambda: peer.poll() is not None or answers_health(url))
            if peer.poll() is not None:
                sys.exit(f"{args.peer} exited with {peer.returncode}")
            yield url
        finally:
            peer.kill()


def measure(name: str, urls: dict[str, str], prompts: list[str], temperature: float, tokens: int, rounds: int) -> None:
    """A rate is the sum of the requests' own decode rates. Every other round takes the servers in reverse."""
    rates, replies = defaultdict(list), {}
    for number in range(rounds):
        for who in list(urls)[:: -1 if number % 2 else 1]:
            with ThreadPoolExecutor(len(prompts)) as pool:
                futures = [pool.submit(ask, urls[who], prompt, temperature, tokens) for prompt in prompts]
            replies[who] = [future.result() for future in futures]
            timings = [reply["timings"] for reply in replies[who]]
            rates[who].append(sum(1e3 * (t["predicted_n"] - 1) / t["predicted_ms"] for t in timings))
    if [reply["choices"] for reply in replies["auto"]] != [reply["choices"] for reply in replies["off"]]:
        sys.exit(f"{name}: drafts changed the text")
    for who in urls:
        rate, plain = statistics.median(rates[who]), statistics.median(rates["off"])
        made, accepted, drafted = (
            sum(reply["timings"].get(key, 0) for reply in replies[who])
            for key in ("predicted_n", "draft_n_accepted", "draft_n")
        )
        counts = f"{made} tokens, {accepted} of {drafted} drafts accepted"
        print(f"{name:12}{who:6}{rate:8.1f} tok/s {rate / plain:5.2f}x  {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", help="the path of llama-server; MODEL must then be a GGUF")
    parser.add_argument("--ridge", type=Path, default=Path(__file__).parent.parent / "build/ridge")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=400, help="most in the file; an essay gets a third, or an eighth")
    parser.add_argument("--rounds", type=int, default=2)
    args, options = parser.parse_known_args()
    if min(args.threads, args.rounds) < 1 or args.tokens < 16:
        parser.error("--threads and --rounds must be at least 1, and --tokens at least 16")

    load = ["--threads", args.threads, "--context", 1024, "--parallel", len(ESSAYS), *options]
    with contextlib.ExitStack() as stack:
        urls = {
            mode: stack.enter_context(Server(args.ridge, args.model, "--draft", mode, *load)).url
            for mode in ("off", "auto")
        }
        peer = {"peer": stack.enter_context(start_peer(args))} if args.peer else {}
        measure("edited file", urls | peer, [EDIT], 0, args.tokens, args.rounds)
        measure("prose", urls, ESSAYS[:1], 0.7, args.tokens // 3, args.rounds)
        measure("16 at once", urls, ESSAYS, 0.7, args.tokens // 8, args.rounds)


if __name__ == "__main__":
    main()
