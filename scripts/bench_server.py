#!/usr/bin/env python3
"""Times `ridge serve` on loopback: one stream beside `ridge bench`, many requests at once, a stream's pauses during
another's prefill, and a long prompt's text.

Further options, such as --device, --quant and --random-weights, go to both commands, and the memory must hold
the model twice. Standard library only.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Server

ROOT = Path(__file__).resolve().parents[1]
LONG_PROMPT_TOKENS = 100_000


def source_text() -> str:
    return "".join(path.read_text() for path in sorted((ROOT / "src").rglob("*.[ch]")))


def stream(server: Server, prompt: list[int], n_tokens: int) -> list[float]:
    """When each token arrived. Lines are not parsed, so that the client takes little of the CPU."""
    body = {"prompt": prompt, "max_tokens": n_tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    connection = server.send("/v1/completions", body)
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    times = [time.perf_counter() for line in response if b'"token_ids":[' in line and b'"token_ids":[]' not in line]
    connection.close()
    return times


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate_in_process(args: argparse.Namespace, options: list[str]) -> float:
    workload = ["--pp", args.pp, "--tg", args.tg, "--runs", 1, "--json"]
    output = subprocess.check_output([args.ridge, "bench", args.model, *map(str, workload), *options])
    return float(json.loads(output)["generation_tps"])


def time_one_stream(server: Server, prompt: list[int], args: argparse.Namespace, options: list[str]) -> None:
    """In turns with `ridge bench`, so that a machine's changing load falls on both alike."""
    pairs = []
    for _ in range(args.runs):
        in_process = rate_in_process(args, options)
        stream(server, prompt, 8)
        times = stream(server, prompt, args.tg)
        pairs.append(((args.tg - 1) / (times[-1] - times[0]), in_process))
    rate, in_process = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"one stream: {rate:.1f} tok/s through HTTP, {in_process:.1f} in process: {rate / in_process:.1%}")


def time_many(server: Server, prompts: list[list[int]], n_tokens: int) -> None:
    n = len(prompts)
    with ThreadPoolExecutor(n) as pool:
        list(pool.map(lambda prompt: stream(server, prompt[:16], 16), prompts))
        start = time.perf_counter()
        spans = list(pool.map(lambda prompt: stream(server, prompt, n_tokens), prompts))
    all_begun, end = max(times[0] for times in spans), max(times[-1] for times in spans)
    together = end - start
    decode = sum(at > all_begun for times in spans for at in times) / (end - all_begun)
    alone = seconds(lambda: [stream(server, prompt, n_tokens) for prompt in prompts])
    print(
        f"{n} requests: {together:.2f} s at once ({decode:.0f} tok/s in all after the last prefill),",
        f"{alone:.2f} s one by one: {alone / together:.2f} times as fast",
    )


def time_pause(server: Server, prompt: list[int]) -> None:
    pause = server.longest_pause(lambda: stream(server, prompt, 1))
    print(f"a stream's longest pause during a prefill of {len(prompt)} tokens: {pause * 1e3:.0f} ms")


def time_long_prompt(server: Server, runs: int) -> None:
    """A conversation of source files, in messages of 2,000 bytes."""
    text = source_text()
    sample = text[:200_000]
    size = LONG_PROMPT_TOKENS * len(sample) // len(server.json("/tokenize", {"content": sample})["tokens"])
    pieces = [text[at : at + 2000] for at in range(0, min(size, len(text)), 2000)]
    messages = [{"role": "assistant" if i % 2 else "user", "content": piece} for i, piece in enumerate(pieces)]
    body = json.dumps({"messages": [*messages, {"role": "user", "content": "Go on."}]}).encode()
    reply = server.request("/v1/messages/count_tokens", body)
    if reply.status != 200:
        print(f"long prompt: not timed ({reply.json()['error']['message']})")
        return
    taken = statistics.median(seconds(lambda: server.request("/v1/messages/count_tokens", body)) for _ in range(runs))
    print(f"long prompt: {reply.json()['input_tokens']} tokens sent, parsed, rendered and tokenized in {taken:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--ridge", type=Path, default=ROOT / "build" / "ridge")
    parser.add_argument("--pp", type=int, default=32, help="tokens in a prompt")
    parser.add_argument("--tg", type=int, default=128, help="tokens in a reply")
    parser.add_argument("--requests", type=int, nargs="+", default=[16], help="how many to send at once")
    parser.add_argument("--beside", type=int, default=2048, help="tokens to prefill beside a running stream")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chunk", type=int, help="for the server")
    args, options = parser.parse_known_args()
    chunk = ["--chunk", str(args.chunk)] if args.chunk else []
    serving = ["--no-cache", "--parallel", str(max(2, *args.requests)), *chunk]
    with Server(args.ridge, args.model, *options, *serving) as server:
        ids = server.json("/tokenize", {"content": source_text()})["tokens"]
        prompts = [ids[i * args.pp : (i + 1) * args.pp] for i in range(max(args.requests))]
        time_one_stream(server, prompts[0], args, options)
        for n in args.requests:
            time_many(server, prompts[:n], args.tg)
        time_pause(server, ids[: args.beside])
        time_long_prompt(server, args.runs)


if __name__ == "__main__":
    main()
