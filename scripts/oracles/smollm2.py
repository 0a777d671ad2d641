"""Stores what transformers, in f32, makes of a SmolLM2 model: greedy replies, and the perplexity of text.txt.

Usage: python scripts/oracles/smollm2.py 135M|1.7B
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "data" / "smollm2"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Translate into French: the café is closed on Sundays.",
]
REPLY_TOKENS = 32
WINDOW = 512


def greedy_reply(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    """With each token come the runners-up and their log-probabilities, by which a test tells a near-tie."""
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    result = model.generate(
        **inputs, do_sample=False, max_new_tokens=REPLY_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    ids = result.sequences[0, len(prompt_ids) :].tolist()
    best = [logits[0].log_softmax(-1).topk(3) for logits in result.logits]
    return {
        "prompt": prompt,
        "prompt_ids": prompt_ids,
        "ids": ids,
        "text": tokenizer.decode(ids, skip_special_tokens=True),
        "best_ids": [top.indices.tolist() for top in best],
        "best_logprobs": [[round(value, 4) for value in top.values.tolist()] for top in best],
    }


def perplexity(model: Any, tokenizer: Any) -> dict[str, Any]:
    ids = tokenizer((FOLDER / "text.txt").read_text(encoding="utf-8"), return_tensors="pt")["input_ids"]
    windows = ids.split(WINDOW, dim=1)
    loss = sum(model(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
    predicted = ids.shape[1] - len(windows)
    return {"window": WINDOW, "tokens": ids.shape[1], "perplexity": round(math.exp(loss / predicted), 5)}


def main(size: str) -> None:
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        expected = {
            "model": name,
            "transformers": transformers.__version__,
            "text": perplexity(model, tokenizer),
            "replies": [greedy_reply(model, tokenizer, prompt) for prompt in PROMPTS],
        }
    (FOLDER / f"{size}.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
