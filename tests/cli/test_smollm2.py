"""Real checkpoints against what scripts/oracles/smollm2.py stored of transformers.

The 135M is downloaded (270 MB). RIDGE_TEST_LARGE=1 adds the 1.7B (3.4 GB).
"""

import json
import os
import re
import subprocess

import pytest
from conftest import DATA, RIDGE, TOY, needs_proc

FOLDER = DATA / "smollm2"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 0.1  # in log-probability; about one step of bf16 at the size of these models' logits
large = pytest.mark.skipif(not os.environ.get("RIDGE_TEST_LARGE"), reason="set RIDGE_TEST_LARGE=1")


@pytest.fixture(params=["135M", pytest.param("1.7B", marks=large)])
def expected(request):
    return json.loads((FOLDER / f"{request.param}.json").read_text())


@pytest.fixture
def perplexity(ridge):
    return lambda model, *args: json.loads(
        ridge("perplexity", model, FOLDER / "text.txt", "--json", *args, timeout=1800).stdout
    )


@pytest.mark.parametrize("index", range(3))
def test_greedy_text(answer, expected, index):
    reply = expected["replies"][index]
    result = answer(
        expected["model"], reply["prompt"], "--max-tokens", len(reply["ids"]), "--logprobs", 0, timeout=1800
    )
    assert result["prompt_token_ids"] == reply["prompt_ids"]
    for ours, ids, logprobs in zip(result["logprobs"], reply["best_ids"], reply["best_logprobs"], strict=True):
        theirs = logprobs[ids.index(ours["id"])]
        assert logprobs[0] - theirs < NEAR_TIE
        assert ours["logprob"] == pytest.approx(theirs, abs=NEAR_TIE)
        if ours["id"] != ids[0]:
            return  # the texts part here
    assert result["text"] == reply["text"]


def test_perplexity(perplexity, expected):
    result = perplexity(expected["model"], "--window", expected["text"]["window"])
    assert result["tokens"] == expected["text"]["tokens"]
    assert result["perplexity"] == pytest.approx(expected["text"]["perplexity"], rel=0.005)


def test_four_bit_kernels_agree_with_ref(perplexity):
    fast, ref = (perplexity(SMALL, "--quant=q4", "--max-tokens=512", "--device", device) for device in ("cpu", "ref"))
    assert fast["tokens"] == 512
    assert fast["perplexity"] == pytest.approx(ref["perplexity"], rel=0.01)


@needs_proc
@pytest.mark.parametrize(
    ("model", "quant", "weight_bytes", "kv_bytes", "state_bytes"),
    [
        (SMALL, "bf16", 134.5e6 * 2, 30 * 2 * 3 * 64 * 2, 0),
        (SMALL, "q4", 134.5e6 * 4.5 / 8, 30 * 2 * 3 * 64 * 2, 0),
        (TOY, "bf16", 8.4e6 * 2, 2 * 2 * 256 * 2, 6 * 4 * 128 * 128 * 4),  # its whole context would take 537 MB
    ],
)
def test_peak_memory(model, quant, weight_bytes, kv_bytes, state_bytes):
    """Read from the kernel while a chat waits for its second message, so loading counts."""
    scratch = 48e6  # activations, the tokenizer, and the program with its libraries
    call = [RIDGE, "run", model, "--quant", quant, "--device=cpu", "--threads=2", "--max-tokens=16", "--json"]
    with subprocess.Popen(call, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("Count the words." + " one two" * 100, file=process.stdin, flush=True)
        turn = json.loads(process.stdout.readline())
        with open(f"/proc/{process.pid}/status") as status:
            peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status.read())[1])
    tokens = len(turn["prompt_token_ids"]) + len(turn["token_ids"])
    assert weight_bytes < peak < 1.15 * weight_bytes + tokens * kv_bytes + state_bytes + scratch
