#!/usr/bin/env python3
"""Measures both errors of the loop watchdog. Standard library only.

`loops MODEL` has a model write greedily, finds the cycle that each reply ends in by brute force, and shows how long
that had run when the reply was ended. Further options go to `ridge serve`.

`files TOKENIZER.json FOLDER...` draws source, data and prose files from the folders, and lists those that the watchdog
would end if a model wrote them. It needs the build target loop_files.
"""

import argparse
import hashlib
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import Server, events

BUILD = Path(__file__).resolve().parents[1] / "build"
KINDS = {
    "source": {".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".py", ".js", ".sh", ".pm", ".cmake", ".css", ".go", ".rs"},
    "data": {".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".svg"},
    "prose": {".md", ".rst", ".txt", ".html", ".pod", ".tex"},
}
FILE_BYTES = range(1000, 200_000)  # a smaller file could not trip it, and a larger one is more than any reply
OPENINGS = [
    "The history of the world",
    "Once upon a time",
    "Dear customer,",
    "def main():",
    "#include <stdio.h>",
    "SELECT name FROM",
    "Chapter 1",
    "The best thing about",
    "Q: Why is the sky blue?",
    "import os",
    "My favourite songs:",
    "La vie est",
    "<html>",
    "Ingredients:",
    "I think that",
    "function add(a, b) {",
]
WORDS = ["hello", "left", "right", "foo", "bar", "count", "value", "line"]


def final_cycle(ids: list[int]) -> tuple[int, int]:
    """The period and the length of the longest stretch at the end that goes round at least twice; or zeros."""
    best = (0, 0)
    for period in range(1, len(ids) // 2 + 1):
        length = period
        while length < len(ids) and ids[-1 - length] == ids[-1 - length + period]:
            length += 1
        if length >= 2 * period and length > best[1]:
            best = (period, length)
    return best


def write(server: Server, path: str, body: dict[str, Any]) -> tuple[list[int], str]:
    """A reply's tokens, and how it ended."""
    choices = [event["choices"][0] for event in events(server.send(path, body | {"stream": True}).getresponse())]
    ids = [token for choice in choices for token in choice["token_ids"]]
    return ids, choices[-1].get("stop_reason") or choices[-1]["finish_reason"]


def measure_loops(args: argparse.Namespace, options: list[str]) -> bool:
    shared = {"temperature": 0, "max_tokens": args.tokens, "return_token_ids": True, "enable_thinking": False}
    requests: list[tuple[str, dict[str, Any]]] = [("/v1/completions", {"prompt": text}) for text in OPENINGS]
    requests += [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": f"Say {w} forever"}]}) for w in WORDS
    ]
    with (
        Server(args.ridge, args.model, "--parallel", len(requests), *options) as server,
        ThreadPoolExecutor(len(requests)) as clients,
    ):
        replies = list(clients.map(lambda it: write(server, it[0], it[1] | shared), requests))
        caught = late = 0
        print(f"{'tokens':>6} {'period':>6} {'cycled':>6}  ending")
        for ids, ending in replies:
            period, length = final_cycle(ids)
            text = server.json("/detokenize", {"tokens": ids[len(ids) - period :]})["content"]
            too_late = length > max(400 if any(map(str.isalpha, text)) else 2000, 4 * period)
            caught += ending == "loop"
            late += too_late
            print(f"{len(ids):6} {period:6} {length:6}  {ending:6} {'LATE ' * too_late}{text[:50]!r}")
    print(f"\n{caught} of {len(replies)} replies were ended as loops; {late} cycles ran for too long")
    return not late


def draw_files(folders: list[Path], n_each: int) -> dict[str, list[Path]]:
    """Distinct UTF-8 files of each kind."""
    paths = sorted(Path(root, name) for folder in folders for root, _, names in os.walk(folder) for name in names)
    random.Random(0).shuffle(paths)
    drawn: dict[str, dict[bytes, Path]] = {kind: {} for kind in KINDS}
    for path in paths:
        files = next((drawn[kind] for kind, suffixes in KINDS.items() if path.suffix in suffixes), None)
        if files is None or len(files) == n_each or not path.is_file() or path.stat().st_size not in FILE_BYTES:
            continue
        data = path.read_bytes()
        if b"\0" not in data and data.decode(errors="ignore").encode() == data:
            files[hashlib.sha256(data).digest()] = path
    return {kind: list(files.values()) for kind, files in drawn.items()}


def measure_files(args: argparse.Namespace) -> bool:
    n_files = n_tripped = 0
    for kind, paths in draw_files(args.folders, args.each).items():
        listing = "".join(f"{path}\n" for path in paths)
        output = subprocess.check_output([args.tool, args.tokenizer], input=listing, text=True)
        *tripped, totals = output.splitlines()
        tokens, seconds = map(float, totals.split())
        print(f"{kind}: {len(tripped)} of {len(paths)} files; {tokens:.0f} tokens at {1e9 * seconds / tokens:.0f} ns")
        print(*(f"  {path}\n" for path in tripped), sep="", end="", flush=True)
        n_files += len(paths)
        n_tripped += len(tripped)
    print(f"{n_tripped} of {n_files} files trip it: {n_tripped / n_files:.3%}")
    return n_tripped < 0.001 * n_files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    loops = commands.add_parser("loops", allow_abbrev=False)
    loops.add_argument("model")
    loops.add_argument("--ridge", type=Path, default=BUILD / "ridge")
    loops.add_argument("--tokens", type=int, default=1000)
    files = commands.add_parser("files")
    files.add_argument("tokenizer")
    files.add_argument("folders", type=Path, nargs="+")
    files.add_argument("--each", type=int, default=2000, help="files of each kind")
    files.add_argument("--tool", type=Path, default=BUILD / "loop_files")
    args, options = parser.parse_known_args()
    return 0 if (measure_loops(args, options) if args.command == "loops" else measure_files(args)) else 1


if __name__ == "__main__":
    sys.exit(main())
