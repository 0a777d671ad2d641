#!/usr/bin/env python3
"""Time Ridge's mlx back end against mlx-lm on one model, in turns, so that a changing load falls on both alike.

    .venv/bin/python scripts/compare_mlx.py mlx-community/Qwen3.5-4B-4bit

Both sample by the model's settings, without drafts. Ridge is also timed with KV reserved for a long context, which
should cost nothing. On Linux, --graphs instead counts a decode step's primitives; it needs the target mlx_preload.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from compare_cpu import output_of

LONG_CONTEXT = 131072
SAMPLING = ("temperature", "top_p", "min_p", "top_k", "repetition_penalty", "presence_penalty")
SETTINGS = ("batch", "prompt_tokens", "generated_tokens", *SAMPLING)


def ridge_command(args: argparse.Namespace, context: int) -> list[Any]:
    work = ["--pp", args.pp, "--tg", args.tg, "--batch", args.batch, "--runs", args.runs, "--context", context]
    weights = ["--random-weights"] if is_config(args.model) else []
    return [args.ridge, "bench", args.model, *weights, "--device", "mlx", "--draft", "off", *work, "--json"]


def is_config(model: str) -> bool:
    return model.endswith(".json")


def records_in(output: str) -> list[Any]:
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return [record for record in records if not record.get("warm_up")]


def run_ridge(args: argparse.Namespace, context: int) -> list[Any]:
    return records_in(output_of(*ridge_command(args, context)))


def run_peer(args: argparse.Namespace, runs: list[Any]) -> list[Any]:
    """In a process of its own, so that only one copy of the model is ever in memory."""
    settings = json.dumps([{key: run[key] for key in SETTINGS} for run in runs])
    return records_in(output_of(sys.executable, __file__, args.model, "--as-peer", settings))


def load_peer(name: str) -> Any:
    """Random weights are quantized as by `mlx_lm.convert -q`, one array at a time."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    if not is_config(name):
        return utils.load(name)[0]
    config = json.loads(Path(name).read_text())
    model_class, arguments_class = utils._get_classes(config)
    model = model_class(arguments_class.from_dict(config))
    model.set_dtype(mx.bfloat16)
    utils.quantize_model(model, config, 64, 4)
    for weights in dict(tree_flatten(model.parameters())).values():
        mx.eval(weights)
    mx.clear_cache()
    return model.eval()


def token_times(model: Any, like: Any) -> list[list[float]]:
    """Repeats one of Ridge's runs, and returns when each request got each of its tokens."""
    import mlx.core as mx
    from mlx_lm import sample_utils
    from mlx_lm.generate import BatchGenerator, generate_step

    sampler = sample_utils.make_sampler(like["temperature"], like["top_p"], like["min_p"], top_k=like["top_k"])
    repetition = like["repetition_penalty"] if like["repetition_penalty"] != 1 else None
    penalties = sample_utils.make_logits_processors(None, repetition, presence_penalty=like["presence_penalty"])
    how: Any = {"max_tokens": like["generated_tokens"], "sampler": sampler, "logits_processors": penalties}
    prompts = [random.choices(range(256), k=like["prompt_tokens"]) for _ in range(like["batch"])]
    times: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    if len(prompts) == 1:
        times[0] = [time.perf_counter() - start for _ in generate_step(mx.array(prompts[0]), model, **how)]
    else:
        generator: Any = BatchGenerator(model, **how)
        ids = generator.insert(prompts)
        while replies := generator.next_generated():
            for reply in replies:
                times[ids.index(reply.uid)].append(time.perf_counter() - start)
    mx.synchronize()
    return times


def time_peer(model: Any, runs: list[Any]) -> None:
    """Each batch size has a warm-up. As in `ridge bench`, prefill lasts until every request has its first token."""
    from mlx_lm.generate import wired_limit

    with wired_limit(model):
        for i, like in enumerate(runs):
            if not i or like != runs[i - 1]:
                token_times(model, like | {"generated_tokens": 4})
            times = token_times(model, like)
            prefill, end = max(own[0] for own in times), max(own[-1] for own in times)
            decoded = sum(at > prefill for own in times for at in own)
            rates = {"prompt_tps": len(times) * like["prompt_tokens"] / prefill}
            print(json.dumps(like | rates | {"generation_tps": decoded / (end - prefill)}), flush=True)


def compare_speed(args: argparse.Namespace) -> None:
    ridge, peer, roomy = [], [], []
    for _ in range(args.rounds):
        ours = run_ridge(args, args.pp + args.tg)
        ridge += ours
        peer += run_peer(args, ours)
        roomy += run_ridge(args, LONG_CONTEXT)
    print(f"Medians of {args.rounds * args.runs} in tok/s, for all requests together")
    print(f"{'':12}{'Ridge':>10}{'mlx-lm':>10}{'ratio':>8}   Ridge with --context {LONG_CONTEXT}")
    for batch in sorted({run["batch"] for run in ridge}):
        for name, rate in [(f"pp{args.pp}", "prompt_tps"), (f"tg{args.tg}", "generation_tps")]:
            a, b, c = (statistics.median(r[rate] for r in side if r["batch"] == batch) for side in (ridge, peer, roomy))
            print(f"{f'{batch} x {name}':12}{a:10.2f}{b:10.2f}{a / b:8.2f}{c:10.2f}")


def compare_graphs(args: argparse.Namespace) -> None:
    args.pp, args.tg, args.batch = 2, 4, "1"
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ |= {"LD_PRELOAD": str(args.ridge.parent / "libmlx_preload.so"), "GRAPH_LOG": log.name}
        runs = run_ridge(args, LONG_CONTEXT)
        ours = Counter(log.readlines()[-1].split())
        run_peer(args, runs)
        theirs = Counter(log.readlines()[-1].split())
    print(f"{'':24}{'Ridge':>8}{'mlx-lm':>8}")
    for name, _ in (ours + theirs).most_common():
        print(f"{name[:24]:24}{ours[name]:8}{theirs[name]:8}")
    print(f"{'all':24}{ours.total():8}{theirs.total():8}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", help="a hub id or a folder that both can load, or a config.json for random 4-bit weights"
    )
    parser.add_argument("--ridge", type=Path, default=Path(__file__).resolve().parent.parent / "build/ridge")
    parser.add_argument("--pp", type=int, default=512, help="prompt tokens")
    parser.add_argument("--tg", type=int, default=128, help="generated tokens")
    parser.add_argument("--batch", default="1,8", help="requests at once")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each engine")
    parser.add_argument("--runs", type=int, default=1, help="in each turn")
    parser.add_argument("--graphs", action="store_true", help="count primitives instead")
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.pp, args.tg - 1, args.rounds, args.runs) < 1:
        parser.error("--pp, --rounds and --runs must be at least 1, and --tg at least 2")
    if args.as_peer:
        time_peer(load_peer(args.model), args.as_peer)
    elif args.graphs:
        compare_graphs(args)
    else:
        compare_speed(args)


if __name__ == "__main__":
    main()
