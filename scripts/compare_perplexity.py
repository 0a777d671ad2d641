"""Print a GGUF file's perplexity under Ridge and under llama.cpp, on the same tokens.

usage: python scripts/compare_perplexity.py RIDGE LLAMA_PERPLEXITY MODEL.gguf TEXT        (of 1,024 tokens or more)

llama-perplexity scores only the second half of a window, so the loss of the first half is taken out of Ridge's.
"""

import json
import math
import re
import subprocess
import sys

WINDOW = 512


def output_of(*call: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(word) for word in call], check=True, capture_output=True, text=True)


def main() -> None:
    ridge, llama, model, text = sys.argv[1:]

    def loss(tokens: int) -> float:
        result = json.loads(
            output_of(ridge, "perplexity", model, text, "--max-tokens", tokens, "--json", "--threads", 1).stdout
        )
        return (tokens - 1) * math.log(result["perplexity"])

    ours = math.exp((loss(WINDOW) - loss(WINDOW // 2 + 1)) / (WINDOW // 2 - 1))
    log = output_of(llama, "-m", model, "-f", text, "-c", WINDOW, "-b", WINDOW, "--chunks", 1, "-t", 1)
    theirs = float(re.findall(r"PPL = ([\d.]+)", log.stdout + log.stderr)[-1])
    print(f"Ridge {ours:.4f}, llama.cpp {theirs:.4f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
