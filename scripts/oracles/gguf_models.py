"""Write tests/data/gguf: tiny models as llama.cpp's converter writes them. Their logits are those in tests/data/tiny.

usage: python scripts/oracles/gguf_models.py LLAMA_CPP        (its source; needs torch and transformers)
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[2] / "tests/data"
CLASSES = {
    "llama3": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe-odd": "Qwen3_5MoeForConditionalGeneration",
    "qwen4_exp-odd": "Qwen4ExpForConditionalGeneration",
}


def convert(llama_cpp: Path, folder: Path, class_name: str, out: Path, **options: object) -> None:
    """convert_hf_to_gguf.py to BF16. It knows only published tokenizers, so it is told that this one is Qwen3.5's."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch) / folder.name))
        config = json.loads((copy / "config.json").read_text()) | {"architectures": [class_name]}
        (copy / "config.json").write_text(json.dumps(config))
        model: Any = conversion.get_model_class(class_name)(copy, gguf.LlamaFileType.MOSTLY_BF16, out, **options)
        model.get_vocab_base_pre = lambda _: "qwen35"
        if not (copy / "tokenizer.json").exists():
            model.set_vocab = lambda: None
        model.write()


def main() -> None:
    (DATA / "gguf").mkdir(exist_ok=True)
    for name, class_name in CLASSES.items():
        convert(Path(sys.argv[1]), DATA / "tiny" / name, class_name, DATA / "gguf" / f"{name}.gguf")


if __name__ == "__main__":
    main()
