#!/usr/bin/env python3
"""Time Ridge against a llama-bench on the CPU, in turns, so that a machine's changing load falls on both alike.

    scripts/compare_cpu.py path/to/llama-bench model.gguf config.json --threads 2 --peer-flags="-rtr 1"

Both run the GGUF, unless Ridge is given its own model of the same shapes: a config.json for random weights, or real
ones, which it quantizes as it loads them. The limit is the bandwidth, measured in each round, over a token's bytes.
With --depth, give ik_llama.cpp's llama-sweep-bench instead, whose flag is a plain -rtr: its llama-bench has no depth.
"""

import argparse
import json
import math
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


def output_of(*command: object, stderr: int = subprocess.PIPE) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, stdout=subprocess.PIPE, stderr=stderr, text=True, check=True).stdout
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(words)} failed:\n{(error.stderr or error.stdout)[-2000:]}")


def run_ridge(args: argparse.Namespace, quant: str, *work: object) -> str:
    model = [args.model, "--quant", quant] if args.model else [args.gguf]
    if args.model and args.model.endswith(".json"):
        model.append("--random-weights")
    settings = ["--device", "cpu", "--threads", args.threads, "--runs", 1, "--draft", "off", "--json"]
    with tempfile.NamedTemporaryFile() as records:
        return output_of(args.ridge, "bench", *model, *settings, *work, "--out", records.name, stderr=subprocess.STDOUT)


def line_of(output: str, start: str) -> str:
    return next(line for line in output.splitlines() if line.startswith(start))


def find_limit(args: argparse.Namespace) -> Rates:
    output = run_ridge(args, "q4", "--pp", 1, "--tg", 1, "--profile")
    cell = line_of(output, "the device's limits").split()[-2]
    bandwidth = math.nan if cell == "-" else float(cell) * 1e9  # the probe needs 1 GB free
    return Rates(math.nan, bandwidth / json.loads(line_of(output, "{"))["weight_bytes_per_token"])


def time_ridge(args: argparse.Namespace, quant: str = "q4") -> Rates:
    def bench(pp: int, tg: int) -> Rates:
        record = json.loads(line_of(run_ridge(args, quant, "--depth", args.depth, "--pp", pp, "--tg", tg), "{"))
        return Rates(record["prompt_tps"], record["generation_tps"])

    # The first token comes from prefill. The peer decodes from the depth and not after the prompt, which is worth a
    # second run only where that depth is cheap to reach.
    if args.depth:
        return bench(args.pp, args.tg + 1)
    return Rates(bench(args.pp, 2).prefill, bench(1, args.tg + 1).decode)


def time_ridge_beside_a_spinner(args: argparse.Namespace) -> Rates:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            return time_ridge(args)
        finally:
            spinner.kill()


def time_peer(args: argparse.Namespace) -> Rates:
    peer = [args.peer, "-m", args.gguf, "-t", args.threads, *shlex.split(args.peer_flags)]
    if not args.depth:
        tests = json.loads(output_of(*peer, "-p", args.pp, "-n", args.tg, "-r", 1, "-o", "json"))
        return Rates(*(test["avg_ts"] for test in tests))
    work = ["-c", args.depth + args.pp, "-ub", args.pp, "-n", args.tg, "--sweep-stride", args.depth // args.pp]
    log = output_of(*peer, *work, "--no-warmup", "--output-format", "jsonl", stderr=subprocess.STDOUT)
    tests = [json.loads(line) for line in log.splitlines() if line.startswith('{"n_kv_max"')]
    return next(Rates(test["speed_pp"], test["speed_tg"]) for test in tests if test["n_kv"] == args.depth)


def report(args: argparse.Namespace, rounds: dict[str, list[Rates]]) -> None:
    medians = {name: Rates(*map(statistics.median, zip(*rates, strict=True))) for name, rates in rounds.items()}
    print(f"Medians of {args.rounds} in tok/s, on {args.threads} threads at depth {args.depth}")
    print(f"{'':20}" + "".join(f"{name:>10}{'of peer':>9}{'of Ridge':>9}" for name in (f"pp{args.pp}", f"tg{args.tg}")))
    for name, rates in medians.items():
        columns = zip(rates, medians["peer"], medians["Ridge"], strict=True)
        cells = "".join(f"{x:10.2f}{x / peer:9.2f}{x / ridge:9.2f}" for x, peer, ridge in columns)
        print(f"{name:20}" + cells.replace("nan", "  -"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="the path of llama-bench")
    parser.add_argument("gguf", help="the peer's model")
    parser.add_argument("model", nargs="?", help="Ridge's model, if not the GGUF")
    parser.add_argument("--peer-flags", default="", help="further flags for llama-bench")
    parser.add_argument("--ridge", default=Path(__file__).parent.parent / "build/ridge")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pp", type=int, default=512, help="prompt tokens")
    parser.add_argument("--tg", type=int, default=128, help="generated tokens")
    parser.add_argument("--depth", type=int, default=0, help="tokens before either: a multiple of --pp")
    parser.add_argument("--quants", nargs="+", default=[], help="time Ridge in these layouts too, as in nvfp4 q4_k")
    parser.add_argument("--busy", action="store_true", help="also time Ridge while another program takes a core")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.threads, args.pp, args.tg, args.rounds) < 1 or args.depth < 0:
        parser.error("--threads, --pp, --tg and --rounds must be at least 1, and --depth at least 0")
    if args.quants and not args.model:
        parser.error("--quants needs a model for Ridge")
    if args.depth % args.pp:
        parser.error("--depth must be a multiple of --pp")

    timers: dict[str, Callable[[argparse.Namespace], Rates]] = {"Ridge": time_ridge, "peer": time_peer}
    timers |= {f"Ridge, {quant}": partial(time_ridge, quant=quant) for quant in args.quants}
    if not args.depth:
        timers["the limit"] = find_limit
    if args.busy:
        timers["Ridge, a core taken"] = time_ridge_beside_a_spinner
    rounds: dict[str, list[Rates]] = {name: [] for name in timers}
    for number in range(1, args.rounds + 1):
        for name, timer in timers.items():
            rates = timer(args)
            rounds[name].append(rates)
            print(f"round {number}, {name}: {rates.prefill:.1f} and {rates.decode:.2f}", file=sys.stderr)
    report(args, rounds)


if __name__ == "__main__":
    main()
