#!/usr/bin/env python3
"""Times models whose weights lie partly on the host, or are split, through `ridge serve` on one large NVIDIA card.

    scripts/bench_big_models.py --moe 35B-A3B.json --flash Flash-Next.json --dense 27B.json

Each option is a model's config, which gets random 4-bit weights; leave one out to skip its rows. A row caps the card
with the --memory that gives its plan, and prints the medians of `ridge bench --url`. Drafts are off.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serving import Server

LOAD = ["--random-weights", "--draft", "off"]
SHORT = ["--context", "8192"]
LARGE_CARD_MIB = 1 << 17
STREAMED_BYTES = 4.28e9  # 20 of the 27B's 64 layers
COLUMNS = {
    "prompt_tokens": 1,
    "prompt_tps": 1,
    "generation_tps": 1,
    "cached_expert_share": 0.01,
    "expert_hit_rate": 0.01,
    "copied_bytes_per_token": 1e6,
    "link_bytes_per_second": 1e9,
}
HEADING = ["prompt", "pp tok/s", "tg tok/s", "cached %", "hits %", "MB/token", "link GB/s"]


def capped(mib: int) -> list[str]:
    return [*SHORT, "--memory", f"{mib}M"]


class Bench:
    def __init__(self, ridge: Path, runs: int, out: Path) -> None:
        self.ridge, self.runs, self.out = ridge, runs, out

    def output(self, *args: object) -> list[Any]:
        done = subprocess.run([self.ridge, *map(str, args), "--json"], stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def plan(self, config: str, *options: object) -> Any:
        return self.output("info", config, *LOAD, *options)[0]["devices"][0]

    def capped_plan(self, config: str, mib: int) -> Any:
        return self.plan(config, *capped(mib), "--gpu", f"{LARGE_CARD_MIB}M")

    def least_memory(self, config: str, enough: Callable[[Any], bool], high: int = LARGE_CARD_MIB) -> int:
        """The least --memory, in MiB, whose plan is `enough`."""
        low = 0
        while high - low > 1:
            middle = (low + high) // 2
            plan = self.capped_plan(config, middle)
            low, high = (low, middle) if plan["fits"] and enough(plan) else (middle, high)
        return high

    def row(self, label: str, config: str, prompts: str, tokens: int, *options: object, device: str = "cuda") -> None:
        with Server(self.ridge, config, *LOAD, "--device", device, "--cache-size", 0, *options) as server:
            grid = ["--pp", prompts, "--tg", tokens, "--runs", self.runs, "--label", label, "--out", self.out]
            records = self.output("bench", "--url", f"{server.url}/v1", "--raw", *grid)
        for first in range(0, len(records), self.runs):
            runs = records[first : first + self.runs]
            cells = [
                f"{statistics.median(run[key] for run in runs) / unit:10.1f}" if runs[0].get(key) else f"{'-':>10}"
                for key, unit in COLUMNS.items()
            ]
            print(f"{label:24}", *cells, "", *options, flush=True)

    def moe(self, config: str) -> None:
        half = self.least_memory(config, lambda plan: plan.get("cached_expert_share", 1) >= 0.5)
        scratch = self.capped_plan(config, half)["scratch_bytes"]
        smallest = self.least_memory(config, lambda plan: plan["scratch_bytes"] > 0.9 * scratch, half)  # the same chunk
        self.row("half cached", config, "512,4096", 64, *capped(half), "--expert-reuse", 0)
        self.row("half cached, 90% hits", config, "64", 512, *capped(half), "--expert-reuse", 0.8)
        self.row("smallest cache", config, "4096", 32, *capped(smallest), "--expert-reuse", 0)

    def flash(self, config: str) -> None:
        plan = self.plan(config, "--gpu", "12G")
        reuse = (0.65 - plan["cached_expert_share"]) / (1 - plan["cached_expert_share"])
        options = ["--memory", plan["device_bytes"], "--expert-reuse", f"{reuse:.2f}"]
        self.row("12 GB, 65% hits", config, "4096", 128, *options)

    def dense(self, config: str) -> None:
        mib = self.least_memory(config, lambda plan: plan.get("streamed_bytes", 0) < STREAMED_BYTES)
        self.row("streamed", config, "4096", 12, *capped(mib - 1))
        self.row("unsplit", config, "4096", 64, *SHORT)
        self.row("split in two", config, "4096", 64, *SHORT, device="cuda:0,cuda:0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("moe", "flash", "dense"):
        parser.add_argument(f"--{name}", metavar="CONFIG")
    parser.add_argument("--ridge", type=Path, default=Path("build/ridge"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("/dev/null"), help="where the records are appended")
    args = parser.parse_args()
    bench = Bench(args.ridge.resolve(), args.runs, args.out)
    print(f"{'':24}", *(f"{name:>10}" for name in HEADING), flush=True)
    for config, rows in [(args.moe, bench.moe), (args.flash, bench.flash), (args.dense, bench.dense)]:
        if config:
            rows(config)


if __name__ == "__main__":
    main()
