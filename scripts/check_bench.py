#!/usr/bin/env python3
"""Checks of `ridge bench` and `ridge report` that go by the clock, and so want an idle machine.

scripts/check_bench.py delays                  # timings against a server with known delays: within 2%
scripts/check_bench.py scale                   # the CPU time of a report on 100,000 records, and on a tenth of them
scripts/check_bench.py benchy URL TOKENIZER    # in turns with llama-benchy, on a server that is running
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

from mock_server import MockServer, paced

ROOT = Path(__file__).resolve().parent.parent


def bench(args: argparse.Namespace, *options: object) -> list[dict[str, Any]]:
    output = subprocess.check_output([args.ridge, "bench", *map(str, options), "--json", "--out", os.devnull])
    return [json.loads(line) for line in output.splitlines()]


def check_delays(args: argparse.Namespace) -> bool:
    first, gap, tokens = 0.5 * args.stretch, 0.02 * args.stretch, 32
    with MockServer(paced(first, gap)) as server:
        records = bench(args, "--url", server.url, "--tg", tokens, "--batch", "1,4", "--runs", args.runs)
    worst = 0.0
    for batch in (1, 4):
        runs = [r for r in records if r["batch"] == batch]
        e2e = first + (tokens - 1) * gap
        known = {"ttft_s": first, "e2e_s": e2e, "request_tps": 1 / gap, "generation_tps": batch / gap}
        known |= {"prompt_tps": batch * runs[0]["prompt_tokens"] / first, "output_tps": batch * tokens / e2e}
        for key, value in known.items():
            found = statistics.median(r[key] for r in runs)
            worst = max(worst, abs(found / value - 1))
            print(f"batch {batch} {key:15}{found:10.3f} for {value:10.3f} {100 * (found / value - 1):+6.2f}%")
    return worst < 0.02


def check_scale(args: argparse.Namespace) -> bool:
    with MockServer(paced()) as server:
        records = bench(
            args, "--url", server.url, "--pp", "512,1024", "--batch", "1,4", "--runs", 5, "--label", "LABEL"
        )
    lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
    seconds = []
    for count in (args.records // 10, args.records):
        with tempfile.NamedTemporaryFile("w") as file:
            file.writelines(lines[i % len(lines)].replace("LABEL", str(i % args.labels)) for i in range(count))
            file.flush()
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([args.ridge, "report", "--json", file.name], stdout=subprocess.DEVNULL, check=True)
            seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
            print(f"{count:9} records, {file.tell() / 1e6:6.0f} MB: {seconds[-1]:.2f} s")
    return bool(seconds[1] < 5 * args.records / 100_000 and seconds[1] < 15 * seconds[0])


def run_benchy(args: argparse.Namespace, book: str) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile("r") as result:
        model = ["--base-url", args.url, "--model", "any", "--tokenizer", args.tokenizer, "--book-url", book]
        work = ["--pp", args.pp, "--tg", args.tg, "--runs", 1, "--exact-tg", "--skip-coherence", "--no-cache"]
        output = ["--latency-mode", "none", "--format", "json", "--save-result", result.name]
        subprocess.run([args.benchy, *model, *map(str, work), *output], stdout=subprocess.DEVNULL, check=True)
        (run,) = json.load(result)["benchmarks"]
    return run["pp_throughput"]["mean"], run["tg_throughput"]["mean"]


def check_benchy(args: argparse.Namespace) -> bool:
    """Both read the same corpus. They agree if their means are within two of llama-benchy's standard deviations."""
    books = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=str(ROOT / "src/bench")))
    threading.Thread(target=books.serve_forever, daemon=True).start()
    ours, theirs = [], []
    for _ in range(args.rounds):
        (record,) = bench(args, "--url", args.url, "--pp", args.pp, "--tg", args.tg, "--runs", 1)
        ours.append((record["prompt_tps"], record["generation_tps"]))
        theirs.append(run_benchy(args, f"http://127.0.0.1:{books.server_port}/corpus.txt"))
    agree = True
    for i, name in enumerate(["prefill", "decode"]):
        (ridge, ridge_sd), (peer, peer_sd) = (
            (statistics.mean(rates), statistics.stdev(rates))
            for rates in ([run[i] for run in side] for side in (ours, theirs))
        )
        print(f"{name:8} ridge bench {ridge:9.2f} (SD {ridge_sd:.2f}), llama-benchy {peer:9.2f} (SD {peer_sd:.2f})")
        agree &= abs(ridge - peer) <= 2 * peer_sd
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ridge", default=ROOT / "build/ridge")
    checks = parser.add_subparsers(required=True)
    delays = checks.add_parser("delays")
    delays.add_argument("--stretch", type=float, default=1, help="lengthen the delays, for a machine that is not idle")
    delays.add_argument("--runs", type=int, default=3)
    delays.set_defaults(check=check_delays)
    scale = checks.add_parser("scale")
    scale.add_argument("--records", type=int, default=100_000)
    scale.add_argument("--labels", type=int, default=1, help="as many as the records makes each its own condition")
    scale.set_defaults(check=check_scale)
    benchy = checks.add_parser("benchy")
    benchy.add_argument("url", help="up to /v1")
    benchy.add_argument("tokenizer", help="the folder or hub id of the served model's")
    benchy.add_argument("--benchy", default="llama-benchy", help="the path of llama-benchy")
    benchy.add_argument("--pp", type=int, default=512)
    benchy.add_argument("--tg", type=int, default=128)
    benchy.add_argument("--rounds", type=int, default=5, choices=range(2, 100), metavar="N")
    benchy.set_defaults(check=check_benchy)
    args = parser.parse_args()
    sys.exit(0 if args.check(args) else "the check failed")


if __name__ == "__main__":
    main()
