#!/usr/bin/env python3
"""Sends a server of the toy model mixed requests from many clients, a third of them bad or dropped midway.

Prints the statuses, and the memory and descriptors of both processes over time. It fails if a status is not the one
due, if work outlives the clients, or if the server does not exit with 0, as after a sanitizer's report.
AddressSanitizer holds freed memory back; set ASAN_OPTIONS=quarantine_size_mb=16 to see it level off early.

With --faults N it instead has agents talk to the server while its instances get SIGKILL or SIGSTOP N times, and fails
if any request is lost or altered.

Further options go to `ridge serve`. Standard library only.
"""

import argparse
import json
import math
import random
import shutil
import socket
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from faults import soak_with_faults
from serving import Server, footprint, wait_until

ROOT = Path(__file__).resolve().parents[1]
TOY = ROOT / "tests" / "data" / "toy-qwen3.5"
CONTEXT = 1024
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ODD_VALUES: list[Any] = [None, True, -1, 1e99, 2**70, "", "x", "\0", [], [[]], [None], {}, {"type": 1}, "é" * 600]

Request = tuple[str, dict[str, Any]]


def write_tiny_model(folder: Path) -> Path:
    """One random Llama layer behind the toy's tokenizer and template. Under the sanitizers the toy would take hours."""
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]:
        shutil.copyfile(TOY / name, folder / name)
    width, vocabulary = 64, 4096
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 1, "tie_word_embeddings": True} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": [vocabulary, width], "norm": [width]}
    shapes |= {f"layers.0.{name}_layernorm": [width] for name in ["input", "post_attention"]}
    shapes |= {f"layers.0.self_attn.{name}_proj": [width, width] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [width, width] for name in ["gate", "up", "down"]}
    rng, header, data = random.Random(0), {}, b""
    for name, shape in shapes.items():
        values = b"".join(struct.pack("<e", rng.gauss(0, 0.3)) for _ in range(math.prod(shape)))
        offsets = [len(data), len(data) + len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).ljust(4096).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


def good_request(rng: random.Random) -> Request:
    tools = rng.random() < 0.1
    a, b = rng.randrange(100), rng.randrange(100)
    text = f"Add {a} and {b}" if tools else rng.choice([f"Repeat this exactly:\n{a} é🎉 {b}", "Say left forever"])
    messages = [{"role": "user", "content": text}]
    limit = 40 if tools else rng.randint(1, 12)
    shared = {"stream": rng.random() < 0.6, "temperature": rng.choice([0, 1])}
    chat = shared | {"messages": messages, "max_tokens": limit, "stop": ["left left"], "logprobs": rng.random() < 0.2}
    anthropic = shared | {"messages": messages, "max_tokens": limit}
    responses = shared | {"input": text, "max_output_tokens": limit}
    if tools:
        chat["tools"] = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
        anthropic["tools"] = [{"name": "add", "input_schema": SCHEMA}]
        responses["tools"] = [{"type": "function", "name": "add", "parameters": SCHEMA}]
        if rng.random() < 0.5:
            chat |= {"tool_choice": "required", "reasoning_effort": "none"}
            anthropic |= {"tool_choice": {"type": "any"}}
    requests: list[Request] = [
        ("/v1/chat/completions", chat),
        ("/v1/messages", anthropic),
        ("/v1/responses", responses),
        ("/v1/completions", shared | {"prompt": rng.choice([text, [a, b]]), "max_tokens": limit}),
        ("/v1/messages/count_tokens", {"messages": messages}),
        ("/tokenize", {"content": text}),
        ("/apply-template", {"messages": messages}),
    ]
    return rng.choices(requests, weights=[6, 4, 4, 3, 1, 1, 1])[0]


def spoil(value: Any, rng: random.Random) -> None:
    """Puts an odd value somewhere inside."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
        spoil(value[key], rng)
    else:
        value[key] = rng.choice(ODD_VALUES)


def good(server: Server, rng: random.Random) -> int:
    reply = server.request(*good_request(rng))
    return 0 if b"event: error" in reply.body or b'"error":{' in reply.body else reply.status


def bad(server: Server, rng: random.Random) -> int:
    path, body = good_request(rng)
    text = json.dumps(body).encode()
    cut = rng.randrange(1, len(text))
    requests: list[tuple[str, object]] = [
        (path, text[:cut]),
        (path, text[:cut] + b"\xff" + text[cut:]),
        (path, b"[" * 1000),
        ("/v1/completions", {"prompt": [1] * CONTEXT}),
        ("/v1/completions", {"prompt": [1 << 30]}),
        ("/v1/completions", {"prompt": "x", "logit_bias": {"999999": 1}}),
    ]
    reply = server.request(*rng.choice(requests))
    return reply.status if reply.json()["error"]["message"] else 0


def spoiled(server: Server, rng: random.Random) -> int:
    path, body = good_request(rng)
    body = json.loads(json.dumps(body))
    limits = {key: body[key] for key in ("max_tokens", "max_output_tokens") if key in body}
    spoil(body, rng)
    return server.request(path, body | limits).status


def dropped(server: Server, rng: random.Random) -> int:
    """Leaves while sending, at once, or when the reply has begun; by a close or a reset."""
    path, body = good_request(rng)
    when = rng.choice(["sending", "sent", "replying"])
    if when == "replying":
        path, body = "/v1/completions", {"prompt": "def", "ignore_eos": True, "stream": True, "max_tokens": 500}
    text = json.dumps(body).encode()
    message = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n".encode() + text
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        if rng.random() < 0.5:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.sendall(message[: rng.randrange(len(message))] if when == "sending" else message)
        for _ in range(rng.randint(1, 3) if when == "replying" else 0):
            client.recv(4096)
    return 499


# Each kind of client: how often it comes, and the statuses that it may get.
CLIENTS: dict[Callable[[Server, random.Random], int], tuple[int, set[int]]] = {
    good: (12, {200}),
    bad: (2, {400}),
    spoiled: (1, {200, 400}),
    dropped: (3, {499}),
}


def soak(server: Server, n_requests: int, n_clients: int, seed: int) -> bool:
    def visit(index: int) -> tuple[Callable[[Server, random.Random], int], int]:
        rng = random.Random(f"{seed} {index}")
        client = rng.choices(list(CLIENTS), [weight for weight, _ in CLIENTS.values()])[0]
        return client, client(server, rng)

    worker = server.instance()["pid"]
    counts: Counter[tuple[str, int, bool]] = Counter()
    print(f"{'requests':>8} {'server':>21} {'worker':>21}")
    with ThreadPoolExecutor(n_clients) as pool:
        for done, (client, status) in enumerate(pool.map(visit, range(n_requests)), 1):
            counts[client.__name__, status, status in CLIENTS[client][1]] += 1
            if done % max(n_requests // 10, 1) == 0:
                print(f"{done:8} {footprint(server.process.pid)} {footprint(worker)}", flush=True)
    wait_until(lambda: server.instance()["active"] + server.metric("vllm:num_requests_running") == 0)
    print(f"{'idle':>8} {footprint(server.process.pid)} {footprint(worker)}\n")
    for (name, status, due), count in sorted(counts.items()):
        print(f"{name:8} {status} {count:7}{'' if due else '  WRONG'}")
    return all(due for _, _, due in counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ridge", type=Path, default=ROOT / "build" / "ridge")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="serve a far smaller, random model")
    parser.add_argument("--faults", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=0, help="over which the faults are spread")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder)) if args.tiny else TOY
        if args.faults:
            with Server(args.ridge, model, "--context", 2 * CONTEXT, "--stall", 5, *options) as server:
                return 0 if soak_with_faults(server, args.faults, args.minutes, args.seed) else 1
        with Server(args.ridge, model, "--context", CONTEXT, *options) as server:
            return 0 if soak(server, args.requests, args.clients, args.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
