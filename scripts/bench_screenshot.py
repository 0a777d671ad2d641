#!/usr/bin/env python3
"""Times the first token after a 1080p screenshot through `ridge serve`, and the longest pause of a running stream.

Further options, such as --device and --random-weights, go to the server. Standard library only.
"""

import argparse
import base64
import json
import random
import statistics
import struct
import time
import zlib
from pathlib import Path

from serving import Server

ROOT = Path(__file__).resolve().parents[1]
WIDTH, HEIGHT = 1920, 1080
GLYPH_WIDTH, GLYPH_HEIGHT = 8, 18


def screenshot(seed: int) -> bytes:
    """A PNG that is full of lines of random glyphs, and so about as large as that of a screen of text."""
    rng = random.Random(seed)

    def glyph_row() -> bytes:
        return b"".join(bytes([rng.choice((255, 255, 255, 140, 20))] * 3) for _ in range(GLYPH_WIDTH))

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    glyphs = [[glyph_row() for _ in range(GLYPH_HEIGHT)] for _ in range(64)]
    lines = [rng.choices(glyphs, k=WIDTH // GLYPH_WIDTH) for _ in range(HEIGHT // GLYPH_HEIGHT)]
    rows = b"".join(b"\0" + b"".join(glyph[y] for glyph in line) for line in lines for y in range(GLYPH_HEIGHT))
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def question(seed: int) -> bytes:
    url = "data:image/png;base64," + base64.b64encode(screenshot(seed)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is on the screen?"}]
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--ridge", type=Path, default=ROOT / "build" / "ridge")
    parser.add_argument("--runs", type=int, default=5)
    args, options = parser.parse_known_args()
    first, last, *timed = (question(seed) for seed in range(args.runs + 2))
    with Server(args.ridge, args.model, *options) as server:

        def ask(body: bytes) -> float:
            start = time.perf_counter()
            server.json("/v1/chat/completions", body)
            return time.perf_counter() - start

        print(f"the first image, which loads the tower: {ask(first) * 1e3:.0f} ms")
        print(f"later ones, of {len(last) / 1e3:.0f} kB a request: {statistics.median(map(ask, timed)) * 1e3:.0f} ms")
        print(f"a running stream's longest pause: {server.longest_pause(lambda: ask(last)) * 1e3:.0f} ms")
        print(*server.log().splitlines()[-4:], sep="\n")


if __name__ == "__main__":
    main()
