#!/usr/bin/env python3
"""Kills a server's instance several times, and shows how long it takes from the signal to the next whole reply.

Further options go to `ridge serve`. Standard library only.
"""

import argparse
import os
import signal
import statistics
import time
from pathlib import Path

from serving import Server


def seconds_to_recover(server: Server) -> float:
    pid = server.instance()["pid"]
    began = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    server.json("/v1/completions", {"prompt": "Once upon a time", "max_tokens": 1})
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--ridge", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "ridge")
    parser.add_argument("--runs", type=int, default=5)
    args, options = parser.parse_known_args()
    with Server(args.ridge, args.model, *options) as server:
        times = [seconds_to_recover(server) for _ in range(args.runs)]
    print(f"serving again after {statistics.median(times):.3f} s (median), {max(times):.3f} s (slowest)")


if __name__ == "__main__":
    main()
