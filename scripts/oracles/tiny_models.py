"""Write tests/data/tiny: small random models, each with the logits that transformers gives for it.

usage: python scripts/oracles/tiny_models.py        (needs torch, transformers and mlx-lm)

Every weight is exact in both bf16 and f16, so a file's type changes no value. The logits come from one f32 pass with
no cache, over the files as written.
"""

import json
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import torch
from safetensors.torch import save, save_file
from transformers import AutoConfig, AutoModelForCausalLM

OUT = Path(__file__).resolve().parents[2] / "tests/data/tiny"
N_TOKENS = 300
POSITIONS = [0, 1, 2, 3, 4, 31, 63, 64, 65, 127, 128, 200, 255, 256, 295, 296, 297, 298, 299]

CausalLM: Any = AutoModelForCausalLM  # its annotations do not cover the calls made here
Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]


@dataclass
class Recipe:
    config: Json
    dtype: torch.dtype = torch.bfloat16
    shards: int = 1


def config_of(model_type: str, **settings: object) -> Json:
    return {
        "model_type": model_type,
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
    } | settings


QWEN3_5_TEXT = config_of(
    "qwen3_5_text",
    num_hidden_layers=3,
    full_attention_interval=2,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=256,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
)

# With the 32 waves of these heads, some stay, some are blended and some slow down.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

RECIPES = {
    "qwen3_5": Recipe({"model_type": "qwen3_5", "text_config": QWEN3_5_TEXT}, shards=3),
    "qwen3_5-odd": Recipe(
        config_of(
            "qwen3_5_text",
            vocab_size=131,
            hidden_size=37,
            intermediate_size=45,
            num_hidden_layers=4,
            num_attention_heads=6,
            head_dim=24,
            linear_num_key_heads=3,
            linear_num_value_heads=9,
            linear_key_head_dim=7,
            linear_value_head_dim=5,
            rms_norm_eps=1e-3,
            tie_word_embeddings=True,
        ),
        torch.float32,
    ),
    "llama": Recipe(
        config_of("llama", num_attention_heads=1, num_key_value_heads=None, head_dim=None, rms_norm_eps=1e-5),
        torch.float32,
    ),
    "llama3": Recipe(config_of("llama", rope_theta=5e5, rope_scaling=LLAMA3_ROPE, tie_word_embeddings=True), shards=2),
    "qwen2": Recipe(config_of("qwen2", rope_theta=1e6, rope_scaling={"type": "linear", "factor": 2.0}), torch.float16),
    "qwen3": Recipe(
        config_of("qwen3", head_dim=128, rope_parameters={"rope_theta": 1e6}, tie_word_embeddings=True),
    ),
}

# For the MLX build of qwen3_5, by the end of a module's path. The rest get 4 bits in groups of 64.
MLX_MIX: dict[str, Json | bool] = {
    "0.linear_attn.in_proj_z": {"bits": 8, "group_size": 64},
    "0.linear_attn.in_proj_b": False,
    "0.linear_attn.out_proj": {"bits": 4, "group_size": 128},
    "0.mlp.up_proj": {"bits": 8, "group_size": 32},
    "1.self_attn.v_proj": {"bits": 8, "group_size": 32},
    "1.mlp.down_proj": {"bits": 8, "group_size": 128},
    "2.linear_attn.out_proj": {"bits": 4, "group_size": 32},
    "lm_head": {"bits": 8, "group_size": 64},
}


def is_centered_norm(name: str) -> bool:
    return "norm" in name and "linear_attn" not in name


def random_tensor(name: str, shape: torch.Size, qwen3_5: bool) -> torch.Tensor:
    """Activations keep a size near 1, and no vector is so close to its default that ignoring it would pass."""
    noise = torch.randn(shape)
    if name.endswith("A_log"):
        return noise - 3  # states last from a few tokens to hundreds
    if "norm" in name:
        return 0.25 * noise + (0 if qwen3_5 and is_centered_norm(name) else 1)
    return noise * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)


def random_tensors(folder: Path, recipe: Recipe) -> Tensors:
    config = AutoConfig.from_pretrained(folder).get_text_config()
    tensors = {}
    for name, weight in CausalLM.from_config(config).named_parameters():
        values = random_tensor(name, weight.shape, "qwen3_5" in config.model_type).bfloat16().half()
        tensors[name] = values.to(torch.float32 if name.endswith("A_log") else recipe.dtype)
    if "text_config" not in recipe.config:
        return tensors
    renamed = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    return renamed | {
        "model.visual.patch_embed.proj.weight": torch.ones(2, 3, 2, 2, 2),
        "mtp.norm.weight": torch.ones(64),
    }


def save_unaligned(tensors: Tensors, path: Path) -> None:
    """The library pads the header to 8 bytes. One more space puts every tensor at an odd address."""
    data = save(tensors, {"format": "pt"})
    (length,) = struct.unpack_from("<Q", data)
    path.write_bytes(struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :])


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_weights(folder: Path, recipe: Recipe) -> None:
    tensors = random_tensors(folder, recipe)
    n = recipe.shards
    files = [f"model-{i + 1:05}-of-{n:05}.safetensors" for i in range(n)] if n > 1 else ["model.safetensors"]
    weight_map = {name: files[i % n] for i, name in enumerate(tensors)}
    for file in files:
        save_unaligned({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if n > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def load_f32(folder: Path) -> Any:
    model, report = CausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return model


def write_expected(folder: Path, model: Any) -> None:
    tokens = torch.randint(model.config.vocab_size, (N_TOKENS,))
    with torch.no_grad():
        logits = model(tokens[None], use_cache=False).logits[0, POSITIONS]
    expected = {"tokens": tokens.to(torch.uint32), "positions": torch.tensor(POSITIONS, dtype=torch.uint32)}
    save_file(expected | {"logits": logits}, folder / "expected.safetensors")


def convert_with_mlx(source: Path, folder: Path) -> Tensors:
    """Quantizes as mlx_lm.convert does. Returns the values that the result holds, in transformers' conventions."""
    model, config = mlx_lm.utils.load_model(source)
    model, config = mlx_lm.utils.quantize_model(
        model,
        config,
        group_size=64,
        bits=4,
        quant_predicate=lambda path, _: next((v for end, v in MLX_MIX.items() if path.endswith(end)), True),
    )
    mlx_lm.utils.save_model(folder, model)
    mlx_lm.utils.save_config(config, folder / "config.json")

    stored = mx.load(str(folder / "model.safetensors"))
    assert isinstance(stored, dict)
    values = {}
    for name, array in stored.items():
        module = name.rpartition(".")[0]
        if name.endswith((".scales", ".biases")):
            continue
        if module + ".scales" in stored:
            settings = config["quantization"].get(module, config["quantization"])
            scales, biases = (stored[module + part].astype(mx.float32) for part in (".scales", ".biases"))
            array = mx.dequantize(array, scales, biases, settings["group_size"], settings["bits"])
        tensor = torch.from_numpy(np.array(array.astype(mx.float32)))
        tensor = tensor.transpose(1, 2) if "conv1d" in name else tensor
        values[name.removeprefix("language_model.")] = tensor - 1 if is_centered_norm(name) else tensor
    return values


def main() -> None:
    for name in [*RECIPES, "qwen3_5-mlx"]:
        shutil.rmtree(OUT / name, ignore_errors=True)
    for seed, (name, recipe) in enumerate(RECIPES.items()):
        torch.manual_seed(seed)
        folder = OUT / name
        folder.mkdir(parents=True)
        write_json(folder / "config.json", recipe.config)
        write_weights(folder, recipe)
        write_expected(folder, load_f32(folder))

    model = load_f32(OUT / "qwen3_5")
    model.load_state_dict(convert_with_mlx(OUT / "qwen3_5", OUT / "qwen3_5-mlx"))
    write_expected(OUT / "qwen3_5-mlx", model)


if __name__ == "__main__":
    main()
