#!/usr/bin/env python3
"""Time Ridge's mlx back end against mlx-lm on one model, in turns, so that a changing load falls on both alike.

    .venv/bin/python scripts/compare_mlx.py mlx-community/Qwen3.5-4B-4bit

Both sample by the model's settings, without drafts. Ridge is also timed with KV reserved for a long context, which
should cost nothing. On Linux, --graphs instead counts a decode step's primitives; it needs the target mlx_preload.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from compare_cpu import output_of

LONG_CONTEXT = 131072


def run_ridge(args: argparse.Namespace, context: int) -> Any:
    work = ["--pp", args.pp, "--tg", args.tg, "--runs", 1, "--draft", "off", "--context", context]
    return json.loads(output_of(args.ridge, "bench", args.model, "--device", "mlx", *work, "--json"))


def run_peer(args: argparse.Namespace, like: Any) -> Any:
    """In a process of its own, so that only one copy of the model is ever in memory."""
    return json.loads(output_of(sys.executable, __file__, args.model, "--as-peer", json.dumps(like)).splitlines()[-1])


def act_as_peer(name: str, like: Any) -> None:
    """Repeats one of Ridge's runs, after a warm-up. As there, the first token counts as prefill."""
    import mlx.core as mx
    from mlx_lm import load, sample_utils
    from mlx_lm.generate import generate_step, wired_limit

    model: Any = load(name)[0]
    sampler = sample_utils.make_sampler(like["temperature"], like["top_p"], like["min_p"], top_k=like["top_k"])
    repetition = like["repetition_penalty"] if like["repetition_penalty"] != 1 else None
    penalties = sample_utils.make_logits_processors(None, repetition, presence_penalty=like["presence_penalty"])
    with wired_limit(model):
        for pp, tg in [(min(like["prompt_tokens"], 32), 2), (like["prompt_tokens"], like["generated_tokens"])]:
            start = time.perf_counter()
            steps = generate_step(
                mx.arange(pp) % 256, model, max_tokens=tg, sampler=sampler, logits_processors=penalties
            )
            times = [time.perf_counter() for _ in steps]
            mx.synchronize()
    print(json.dumps({"prompt_tps": pp / (times[0] - start), "generation_tps": (tg - 1) / (times[-1] - times[0])}))


def compare_speed(args: argparse.Namespace) -> None:
    rounds = []
    for _ in range(args.rounds):
        ours = run_ridge(args, args.pp + args.tg)
        rounds.append((ours, run_peer(args, ours), run_ridge(args, LONG_CONTEXT)))
    print(f"Medians of {args.rounds} in tok/s")
    print(f"{'':8}{'Ridge':>10}{'mlx-lm':>10}{'ratio':>8}   Ridge with --context {LONG_CONTEXT}")
    for name, rate in [(f"pp{args.pp}", "prompt_tps"), (f"tg{args.tg}", "generation_tps")]:
        ridge, peer, roomy = (statistics.median(run[rate] for run in side) for side in zip(*rounds, strict=True))
        print(f"{name:8}{ridge:10.2f}{peer:10.2f}{ridge / peer:8.2f}{roomy:10.2f}")


def compare_graphs(args: argparse.Namespace) -> None:
    args.pp, args.tg = 2, 4
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ |= {"LD_PRELOAD": str(args.ridge.parent / "libmlx_preload.so"), "GRAPH_LOG": log.name}
        run = run_ridge(args, LONG_CONTEXT)
        ours = Counter(log.readlines()[-1].split())
        run_peer(args, run)
        theirs = Counter(log.readlines()[-1].split())
    print(f"{'':24}{'Ridge':>8}{'mlx-lm':>8}")
    for name, _ in (ours + theirs).most_common():
        print(f"{name[:24]:24}{ours[name]:8}{theirs[name]:8}")
    print(f"{'all':24}{ours.total():8}{theirs.total():8}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder that both can load")
    parser.add_argument("--ridge", type=Path, default=Path(__file__).resolve().parent.parent / "build/ridge")
    parser.add_argument("--pp", type=int, default=512, help="prompt tokens")
    parser.add_argument("--tg", type=int, default=128, help="generated tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--graphs", action="store_true", help="count primitives instead")
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.pp, args.tg - 1, args.rounds) < 1:
        parser.error("--pp and --rounds must be at least 1, and --tg at least 2")
    if args.as_peer:
        act_as_peer(args.model, args.as_peer)
    elif args.graphs:
        compare_graphs(args)
    else:
        compare_speed(args)


if __name__ == "__main__":
    main()
