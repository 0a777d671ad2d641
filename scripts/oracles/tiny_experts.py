"""Add to tests/data/tiny: small random models with experts, Flash-Next among them, each with an MTP head.

usage: python scripts/oracles/tiny_experts.py        (needs torch, transformers and mlx-lm)

The trunk's logits come from transformers as in tiny_models.py, and the head's from mtp_head.py. A device's rounding
could decide a narrow choice of experts or blocks, so the text is drawn token by token until there is none.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import torch
from mtp_head import BLOCK, Head
from safetensors.torch import save_file
from tiny_models import (
    OUT,
    CausalLM,
    Json,
    Tensors,
    convert_with_mlx,
    is_centered_norm,
    load_f32,
    random_tensor,
    save_unaligned,
    write_json,
)
from transformers import AutoConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp

N_TOKENS, END_TOKEN = 80, 5
POSITIONS = [0, 1, 2, 3, 9, 18, 19, 20, 21, 22, 23, 40, 63, 64, 65, 76, 77, 78, 79]
FLOAT_MARGIN, QUANTIZED_MARGIN = 0.03, 0.1  # with quantized weights, a device may round inputs to 8 bits
DRAFTS = [7, 7, 7]

# Shapes that every back end runs.
EVEN = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "max_position_embeddings": 512,
    "eos_token_id": END_TOKEN,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
ODD = EVEN | {
    "hidden_size": 19,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 6,
    "shared_expert_intermediate_size": 9,
}
FLASH = {
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 64,
    "ple_layer_ids": [1],
    "ple_embed_dim": 256,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 4 * BLOCK,
    "indexer_compress_ratio": BLOCK,
}
ODD_FLASH = FLASH | {
    "hc_count": 3,
    "hc_lowrank": 5,
    "ple_layer_ids": [3],
    "ple_embed_dim": 18,
    "heads_per_ngram": 3,
    "split_ngram_parts": 11,  # the last is short, and the tenth sorts before the second
    "indexer_n_heads": 3,
    "indexer_head_dim": 10,
}


def random_weights(config: Any) -> Tensors:
    """In transformers' names and shapes as it holds them in memory. The head's layer is like the trunk's second."""
    state = CausalLM.from_config(config).state_dict()
    shapes = {name: tensor.shape for name, tensor in state.items() if tensor.is_floating_point()}
    for name, shape in list(shapes.items()):
        if found := re.fullmatch(r"model\.(layers\.1\.|(?=norm|hyper))(.*)", name):
            shapes["mtp." + ("layers.0." if found[1] else "") + found[2]] = shape
    width, lanes = config.hidden_size, getattr(config, "hc_count", 1)
    own = {"fc": [width, 2 * width]} if lanes == 1 else {"fc_embedding": [width, width], "fc_hidden": [width, width]}
    own |= {"pre_fc_norm_embedding": [width], "pre_fc_norm_hidden": [lanes * width]}
    shapes |= {f"mtp.{name}.weight": torch.Size(shape) for name, shape in own.items()}
    return dict(state) | {name: random_tensor(name, shape, True).bfloat16() for name, shape in shapes.items()}


def split_experts(tensors: Tensors) -> Tensors:
    """gate_proj, up_proj and down_proj, each for all the experts, as MLX has them."""
    split = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*)experts\.(gate_up|down)_proj", name):
            parts = found[2].split("_")
            for part, values in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                split[f"{found[1]}switch_mlp.{part}_proj.weight"] = values.contiguous()
        else:
            split[name] = tensor
    return split


def fuse_experts(tensors: Tensors) -> Tensors:
    fused = {name: tensor for name, tensor in tensors.items() if "switch_mlp" not in name}
    for mlp in {name.partition("switch_mlp")[0] for name in tensors if "switch_mlp" in name}:
        gate, up, down = (tensors[f"{mlp}switch_mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
        fused |= {mlp + "experts.gate_up_proj": torch.cat([gate, up], 1), mlp + "experts.down_proj": down}
    return fused


def head_of(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}


def trunk_of(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


def one_by_one(tensors: Tensors) -> Tensors:
    """A tensor for each expert."""
    single: Tensors = {}
    for name, tensor in split_experts(tensors).items():
        if "switch_mlp" in name:
            single |= {name.replace("switch_mlp", f"experts.{e}"): values.clone() for e, values in enumerate(tensor)}
        else:
            single[name] = tensor
    return single


def in_pieces(tensors: Tensors, config: Json, stem: str) -> Tensors:
    """The n-gram table, as published."""
    cut: Tensors = {}
    for name, tensor in tensors.items():
        if ".ngram_embedding." in name:
            pieces = enumerate(tensor.chunk(config["text_config"]["split_ngram_parts"]))
            cut |= {name.replace(".weight", f".{stem}{i}.weight"): piece.clone() for i, piece in pieces}
        else:
            cut[name] = tensor
    return cut


def as_torch(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32) if dtype.is_floating_point else array)).to(dtype)


def quantize(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """What a file holds at 4 bits in groups of 64, and the values that those stand for."""
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and tensor.shape[-1] % 64 == 0:
            codes, scales, biases = mx.quantize(mx.array(tensor.float().numpy()).astype(mx.bfloat16), 64, 4)
            module = name.removesuffix(".weight")
            stored[name] = as_torch(codes, torch.uint32)
            stored[module + ".scales"] = as_torch(scales, torch.bfloat16)
            stored[module + ".biases"] = as_torch(biases, torch.bfloat16)
            exact = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), 64, 4)
            values[name] = as_torch(exact, torch.float32)
    return stored, values


def start(folder: Path, model_type: str, settings: Json) -> tuple[Json, Tensors]:
    config = {"model_type": model_type, "text_config": {"model_type": model_type + "_text"} | settings}
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    return config, random_weights(AutoConfig.from_pretrained(folder).get_text_config())


def write_as_published(folder: Path, config: Json, tensors: Tensors) -> Any:
    """As in Qwen3.5's own files, the trunk's experts are fused and the head's are not. Returns the model."""
    trunk = in_pieces(trunk_of(tensors), config, "shard_")
    trunk = {name.replace("model.", "model.language_model."): tensor for name, tensor in trunk.items()}
    save_unaligned(trunk | one_by_one(head_of(tensors)), folder / "model.safetensors")
    write_json(folder / "config.json", config)
    return load_f32(folder)


def write_flash_for_mlx(folder: Path, config: Json, tensors: Tensors, verbatim: bool) -> Tensors:
    """mlx-lm lacks Flash-Next, so this follows the builds that others publish: with raw norms and floats if `verbatim`,
    or else with 1 added to the norms and 4 bits. Returns the values that the latter holds."""
    shifted = {name: t + 1 for name, t in tensors.items() if is_centered_norm(name) and not verbatim}
    turned = {name: t.transpose(1, 2).contiguous() for name, t in tensors.items() if "conv1d" in name}
    stored = in_pieces(split_experts(tensors | shifted | turned), config, "shards.")
    if not verbatim:
        stored, config = quantize(stored)[0], config | {"quantization": {"bits": 4, "group_size": 64}}
    folder.mkdir(exist_ok=True)
    save_file({"language_model." + name: t for name, t in stored.items()}, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    return fuse_experts(quantize(split_experts(tensors))[1] | {name: t.float() - 1 for name, t in shifted.items()})


def margins_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """By position, the narrowest of its choices, on a scale on which scores have a deviation near 1."""
    gaps, select = [], modeling_qwen4_exp.select_topk_indices

    def note(scores: torch.Tensor, n: int) -> None:
        best = scores.reshape(len(tokens), -1).topk(n + 1).values
        gaps.append((best[:, -2] - best[:, -1]).nan_to_num(np.inf))

    def note_blocks(scores: torch.Tensor, budget: int) -> torch.Tensor:
        note(scores / model.config.indexer_n_heads**0.5, budget)
        return select(scores, budget)

    def note_experts(router: Any, inputs: Any, outputs: Any) -> None:
        note(outputs[0] / outputs[0].square().mean().sqrt(), router.top_k)

    hooks = [layer.mlp.gate.register_forward_hook(note_experts) for layer in model.model.layers]
    with patch.object(modeling_qwen4_exp, "select_topk_indices", note_blocks):
        model(tokens[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(gaps).amin(0)


def clear_text(model: Any, margin: float) -> torch.Tensor:
    """About one token in four is the end token, which cuts n-grams short."""

    def draw() -> int:
        return END_TOKEN if torch.rand(1) < 0.25 else int(torch.randint(model.config.vocab_size, (1,)))

    tokens = torch.tensor([draw() for _ in range(N_TOKENS)])
    while len(narrow := (margins_of(model, tokens) < margin).nonzero()):
        at = int(narrow[0])
        tokens[at - 1 if at and torch.rand(1) < 0.02 else at] = draw()  # sometimes no token will do
    assert ((tokens[1:] == END_TOKEN) & (tokens[:-1] == END_TOKEN)).any()
    return tokens


def write_expected(folder: Path, model: Any, values: Tensors, margin: float) -> None:
    """The head drafts from positions at least ten apart, at which its own choices are clear."""
    model.load_state_dict(trunk_of(values))
    tokens, seen = clear_text(model, margin), []
    if hasattr(model.model, "norm"):
        model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    else:
        model.model.hyper_connection_mixer.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    logits = model(tokens[None], use_cache=False).logits[0, POSITIONS]

    shared = {"embed_tokens.weight": values["model.embed_tokens.weight"], "lm_head.weight": values["lm_head.weight"]}
    weights = {
        name.removeprefix("mtp."): t.double().numpy() for name, t in (one_by_one(head_of(values)) | shared).items()
    }
    rounds: dict[int, Any] = {}
    for position in range(N_TOKENS - len(DRAFTS)):
        head = Head(model.config, weights)
        drafted = head.draft(seen[0][0, :position].double().numpy(), tokens[: position + 1].tolist(), DRAFTS)
        if head.margin >= margin and position >= max(rounds, default=-10) + 10:
            rounds[position] = drafted
    assert len(rounds) >= 4, rounds.keys()
    numbers = {"tokens": tokens.tolist(), "positions": POSITIONS, "rounds": list(rounds), "drafts": DRAFTS}
    expected = {name: torch.tensor(items, dtype=torch.uint32) for name, items in numbers.items()}
    draft_logits = torch.tensor(np.concatenate(list(rounds.values())), dtype=torch.float32)
    save_file(expected | {"logits": logits, "draft_logits": draft_logits}, folder / "expected.safetensors")


def write_odd(name: str, settings: Json) -> tuple[Json, Tensors]:
    folder = OUT / f"{name}-odd"
    config, tensors = start(folder, name, settings)
    model = write_as_published(folder, config, tensors)
    assert all(torch.equal(t, tensors[key].to(t.dtype)) for key, t in model.state_dict().items())
    write_expected(folder, model, tensors, FLOAT_MARGIN)
    return config, tensors


def write_moe_mlx(scratch: Path) -> None:
    """mlx-lm's converter drops the head, so that goes in a file of its own, with raw norms."""
    folder = OUT / "qwen3_5_moe-mlx"
    config, tensors = start(scratch, "qwen3_5_moe", EVEN)
    model = write_as_published(scratch, config, trunk_of(tensors))
    trunk = convert_with_mlx(scratch, folder)
    stored, head = quantize(split_experts(head_of(tensors)))
    save_file(stored, folder / "mtp.safetensors")
    write_expected(folder, model, fuse_experts(trunk | head), QUANTIZED_MARGIN)


def write_flash_mlx(scratch: Path) -> None:
    folder = OUT / "qwen4_exp-mlx"
    config, tensors = start(scratch, "qwen4_exp", EVEN | FLASH)
    model = write_as_published(scratch, config, tensors)
    write_expected(folder, model, write_flash_for_mlx(folder, config, tensors, verbatim=False), QUANTIZED_MARGIN)


def main() -> None:
    for old in [*OUT.glob("qwen3_5_moe*"), *OUT.glob("qwen4_exp*")]:
        shutil.rmtree(old)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    write_odd("qwen3_5_moe", ODD)
    raw = OUT / "qwen4_exp-odd-mlx"
    write_flash_for_mlx(raw, *write_odd("qwen4_exp", ODD | ODD_FLASH), verbatim=True)
    shutil.copy(OUT / "qwen4_exp-odd/expected.safetensors", raw)
    with tempfile.TemporaryDirectory() as scratch:
        write_moe_mlx(Path(scratch, "moe"))
        write_flash_mlx(Path(scratch, "flash"))


if __name__ == "__main__":
    main()
