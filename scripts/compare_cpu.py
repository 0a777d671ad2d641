#!/usr/bin/env python3
"""Time Ridge against a llama-bench on the CPU, in turns, so that a machine's changing load falls on both alike.

    scripts/compare_cpu.py path/to/llama-bench model.gguf config.json --threads 2 --peer-flags="-rtr 1"

Ridge runs the config's shapes with random weights, so the GGUF should have the same shapes and as many bits a weight.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(words)} failed:\n{error.stderr[-2000:]}")


def time_ridge(args: argparse.Namespace) -> Rates:
    def bench(depth: int, pp: int, tg: int, rate: str) -> float:
        model = [args.config, "--random-weights", "--device", "cpu", "--threads", args.threads]
        work = ["--depth", depth, "--pp", pp, "--tg", tg, "--runs", 1]
        return float(json.loads(output_of(args.ridge, "bench", *model, *work, "--json"))[rate])

    # As in llama-bench, decode starts at the depth and not after the prompt. The first token comes from prefill.
    return Rates(bench(args.depth, args.pp, 1, "prompt_tps"), bench(args.depth, 1, args.tg + 1, "generation_tps"))


def time_peer(args: argparse.Namespace) -> Rates:
    def seconds(*work: object) -> list[float]:
        model = ["-m", args.gguf, "-t", args.threads, *shlex.split(args.peer_flags)]
        return [test["avg_ns"] / 1e9 for test in json.loads(output_of(args.peer, *model, *work, "-r", 1, "-o", "json"))]

    if not args.depth:
        prefill, decode = seconds("-p", args.pp, "-n", args.tg)
        return Rates(args.pp / prefill, args.tg / decode)
    # ik_llama.cpp has no depth option. Its -gp times decode after a prompt; prefill is the difference of two prompts.
    prompts = f"{args.depth},{args.depth + args.pp}"
    short, long, decode = seconds("-p", prompts, "-n", 0, "-gp", f"{args.depth},{args.tg}")
    return Rates(args.pp / (long - short), args.tg / decode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="the path of llama-bench")
    parser.add_argument("gguf", help="the peer's model")
    parser.add_argument("config", help="the same model's config.json")
    parser.add_argument("--peer-flags", default="", help="further flags for llama-bench")
    parser.add_argument("--ridge", default=Path(__file__).parent.parent / "build/ridge")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pp", type=int, default=512, help="prompt tokens")
    parser.add_argument("--tg", type=int, default=128, help="generated tokens")
    parser.add_argument("--depth", type=int, default=0, help="tokens before either; the peer must be ik_llama.cpp")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.threads, args.pp, args.tg, args.rounds) < 1 or args.depth < 0:
        parser.error("--threads, --pp, --tg and --rounds must be at least 1, and --depth at least 0")

    ours, theirs = [], []
    for number in range(1, args.rounds + 1):
        ours.append(time_ridge(args))
        theirs.append(time_peer(args))
        turns = (f"{who} {r.prefill:.1f} and {r.decode:.2f}" for who, r in [("Ridge", ours[-1]), ("peer", theirs[-1])])
        print(f"round {number}: {', '.join(turns)}", file=sys.stderr)

    print(f"Medians of {args.rounds} in tok/s, on {args.threads} threads at depth {args.depth}")
    print(f"{'':8}{'Ridge':>10}{'peer':>10}{'ratio':>8}")
    for i, name in enumerate([f"pp{args.pp}", f"tg{args.tg}"]):
        ridge, peer = (statistics.median(rates[i] for rates in side) for side in (ours, theirs))
        print(f"{name:8}{ridge:10.2f}{peer:10.2f}{ridge / peer:8.2f}")


if __name__ == "__main__":
    main()
