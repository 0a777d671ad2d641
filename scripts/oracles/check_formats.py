"""Send the toy model through mlx-lm's converter and through llama.cpp's, and check that each build keeps its text.

usage: python scripts/oracles/check_formats.py RIDGE LLAMA_CPP LLAMA_QUANTIZE
       (needs torch, transformers and mlx-lm)

LLAMA_CPP is that project's source, and LLAMA_QUANTIZE its program.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx_lm
from gguf_models import convert
from tokenizers import Tokenizer

TOY = Path(__file__).resolve().parents[2] / "tests/data/toy-qwen3.5"
TOKENIZER = Tokenizer.from_file(str(TOY / "tokenizer.json"))
MLX: dict[str, dict[str, Any]] = {
    "4-bit-32": {"q_bits": 4, "q_group_size": 32},
    "4-bit-128": {"q_bits": 4, "q_group_size": 128},
    "5-bit": {"q_bits": 5},
    "6-bit": {"q_bits": 6},
    "8-bit": {"q_bits": 8},
    "mixed_4_6": {"quant_predicate": "mixed_4_6", "q_group_size": 64},
    "mxfp4": {"q_mode": "mxfp4"},
    "nvfp4": {"q_mode": "nvfp4"},
    "mxfp8": {"q_mode": "mxfp8"},
}
GGUF = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL"]


def builds(llama_cpp: Path, quantizer: Path, scratch: Path) -> Iterator[Path]:
    convert(llama_cpp, TOY, "Qwen3_5ForConditionalGeneration", scratch / "BF16.gguf", split_max_tensors=70)
    whole = next(scratch.glob("BF16-00001-of-*.gguf"))
    yield whole
    for kind in GGUF:
        path = scratch / f"{kind}.gguf"
        subprocess.run([quantizer, whole, path, kind, "1"], check=True, capture_output=True)
        yield path
    for name, options in MLX.items():
        mlx_lm.convert(str(TOY), str(scratch / name), quantize=True, **options)
        yield scratch / name


def keeps_text(ridge: Path, model: Path, case: dict[str, Any]) -> bool:
    """A lone message goes through the build's own template. Conversations and tools are given as rendered."""
    if len(case["messages"]) == 1 and "tools" not in case:
        prompt, form = case["messages"][0]["content"], "--think=" + ("on" if case["enable_thinking"] else "off")
    else:
        prompt, form = TOKENIZER.decode(case["prompt_ids"], skip_special_tokens=False), "--raw"
    call = [str(ridge), "run", str(model), prompt, form, f"--max-tokens={len(case['output_ids'])}"]
    result = json.loads(subprocess.check_output([*call, "--temperature=0", "--threads=1", "--json"]))
    return (result["prompt_token_ids"], result["token_ids"]) == (case["prompt_ids"], case["output_ids"])


def main() -> None:
    ridge, llama_cpp, quantizer = (Path(argument).resolve() for argument in sys.argv[1:])
    cases = json.loads((TOY / "expected.json").read_text())["cases"]
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for model in builds(llama_cpp, quantizer, Path(scratch)):
            changed = [case["name"] for case in cases if not keeps_text(ridge, model, case)]
            print(f"{model.name}: keeps {len(cases) - len(changed)} of {len(cases)} replies", *changed, flush=True)
            failures += len(changed)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
