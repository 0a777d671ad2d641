#!/usr/bin/env python3
"""Times the prefix cache through `ridge serve`: hits from the device and from disk, and what keeping it costs.

    scripts/bench_cache.py MODEL [--cached 33000] [--prefill 8000] [--runs 3] [--ridge build/ridge] [SERVE OPTION...]

Prompts are token ids, and the disk tier is in a temporary folder. It starts the server three times.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from serving import Server

NEW, DECODE = 50, 128


def tokens(seed: int, n: int) -> list[int]:
    return random.Random(seed).choices(range(256), k=n)


def complete(server: Server, prompt: list[int], max_tokens: int = 1) -> Any:
    """The reply's timings, and `ms` as the client saw it."""
    body = json.dumps({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}).encode()
    start = time.perf_counter()
    timings = server.json("/v1/completions", body)["timings"]
    return timings | {"ms": 1e3 * (time.perf_counter() - start)}


def hit(server: Server, prefix: list[int], run: int) -> float:
    reply = complete(server, [*prefix, run, *tokens(run, NEW - 1)])
    if reply["cache_n"] != len(prefix):
        raise RuntimeError(f"{reply['cache_n']} tokens were reused, not {len(prefix)}:\n{server.log()}")
    return float(reply["ms"])


def upkeep(server: Server, n_prompt: int, runs: int) -> tuple[float, float]:
    """Milliseconds for a new prompt, and for each token of a reply that runs while that prompt is written out."""
    prefill, decode = [], []
    for run in range(runs + 1):
        prefill.append(complete(server, [100 + run, *tokens(100 + run, n_prompt - 1)])["ms"])
        decode.append(complete(server, [200 + run] * 16, DECODE)["predicted_ms"] / (DECODE - 1))
    return statistics.median(prefill[1:]), statistics.median(decode[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--ridge", type=Path, default=Path(__file__).parents[1] / "build" / "ridge")
    parser.add_argument("--cached", type=int, default=33000, help="tokens of the prefix that is hit")
    parser.add_argument("--prefill", type=int, default=8000, help="tokens of the prompts that are new; 0 for none")
    parser.add_argument("--runs", type=int, default=3)
    args, serve_options = parser.parse_known_args()
    prefix = [99, *tokens(99, args.cached - 1)]

    with tempfile.TemporaryDirectory() as folder:

        def start(*more: str) -> Server:
            context = max(args.cached, args.prefill) + 2 * DECODE
            usual = ["--cache-dir", folder, "--context", context, "--draft", "off"]
            return Server(args.ridge, args.model, *usual, *serve_options, *more)

        with start() as server:
            complete(server, tokens(98, NEW))
            cold = complete(server, prefix)["ms"]
            print(f"cold, {args.cached} tokens: {cold:10.1f} ms", flush=True)
            hits = [hit(server, prefix, run) for run in range(args.runs + 2)]
            print(f"{NEW} more, from the device: {statistics.median(hits):6.1f} ms", [round(ms, 1) for ms in hits])
        with start() as server:
            complete(server, tokens(98, NEW))
            disk = hit(server, prefix, args.runs + 2)
            print(f"{NEW} more, from disk: {disk:12.1f} ms, {cold / disk:.1f} times as fast as cold", flush=True)
            if not args.prefill:
                return
            kept = upkeep(server, args.prefill, args.runs)
        with start("--no-cache") as server:
            complete(server, tokens(98, NEW))
            plain = upkeep(server, args.prefill, args.runs)
    for name, on, off in zip((f"prefill of {args.prefill}", "decode, a token"), kept, plain, strict=True):
        print(f"{name}: {on:.2f} ms with the cache, {off:.2f} ms without: {100 * (on / off - 1):+.1f}%")


if __name__ == "__main__":
    main()
