#!/usr/bin/env python3
"""Sends distinct long prompts to `ridge serve`, and checks that its resident memory levels off under `--memory`.

scripts/cache_memory.py MODEL [--memory 2G] [--prompts 200] [--tokens 2000] [--ridge build/ridge] [SERVE OPTION...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from bench_cache import complete, tokens
from serving import Server


def resident(pids: list[int]) -> int:
    sizes = subprocess.check_output(["ps", "-o", "rss=", "-p", ",".join(map(str, pids))], text=True)
    return 1024 * sum(map(int, sizes.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--ridge", type=Path, default=Path(__file__).parents[1] / "build" / "ridge")
    parser.add_argument("--memory", default="2G", help="in M or G")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=2000)
    args, serve_options = parser.parse_known_args()
    cap = float(args.memory[:-1]) * {"M": 2**20, "G": 2**30}[args.memory[-1]]

    sizes = []
    with Server(args.ridge, args.model, "--device", "cpu", "--memory", args.memory, *serve_options) as server:
        pids = [server.process.pid, server.instance()["pid"]]
        for i in range(1, args.prompts + 1):
            complete(server, tokens(i, args.tokens), 2)
            sizes.append(resident(pids))
            if i % max(1, args.prompts // 10) == 0:
                print(f"{i:5} prompts: {sizes[-1] / 2**20:8.1f} MiB", flush=True)
    growth = sizes[-1] / sizes[len(sizes) * 3 // 4] - 1
    print(f"at most {max(sizes) / 2**20:.1f} of {cap / 2**20:.0f} MiB; {growth:+.1%} over the last quarter")
    sys.exit(max(sizes) > cap or growth > 0.02)


if __name__ == "__main__":
    main()
