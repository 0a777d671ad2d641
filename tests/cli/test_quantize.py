"""`ridge quantize`, with mlx-lm as the other reader and its rounding as the mark to beat."""

import json
import resource
import signal
import subprocess

import builds
import mlx.core as mx
import mlx_lm
import pytest
from conftest import DATA, RIDGE, TOY
from test_formats import keeps_its_text  # noqa: F401

SMALL = DATA / "tiny" / "qwen2"


def tensors_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def floats(array):
    return array if array.dtype == mx.uint8 else array.astype(mx.float32)


def squared_error(weight, codes, *factors, **settings):
    values = mx.dequantize(codes, *map(floats, factors), dtype=mx.float32, **settings)
    return (values - weight).square().sum().item()


def test_toy_is_mlx_lms_conversion_with_the_head(ridge, keeps_its_text, toy_q4, tmp_path):  # noqa: F811
    folder = tmp_path / "new" / "toy"
    planned = ridge("quantize", TOY, folder, "--dry-run").stdout
    assert not folder.parent.exists()
    assert ridge("quantize", TOY, f"{folder}/").stdout.split(": ")[1] == planned.split(": ")[1]
    keeps_its_text(folder)
    mlx_lm.utils.load_model(folder)

    ours, theirs = tensors_of(folder), tensors_of(toy_q4)
    assert {name: (t.shape, t.dtype) for name, t in ours.items()} == {n: (t.shape, t.dtype) for n, t in theirs.items()}
    vectors = [name for name in ours if name.rpartition(".")[0] + ".scales" not in ours]
    assert vectors and all(mx.array_equal(ours[name], theirs[name]) for name in vectors)
    head = {name for name in builds.toy_tensors() if name.startswith("mtp.")}
    assert head <= set(mx.load(str(folder / "mtp.safetensors")))


@pytest.mark.parametrize(
    "mode, bits, group",
    [("affine", 2, 32), ("affine", 3, 64), ("affine", 4, 64), ("affine", 5, 32), ("affine", 6, 64), ("affine", 8, 64)]
    + [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)],
)
def test_loses_less_than_mlx(ridge, tmp_path, mode, bits, group):
    ridge("quantize", SMALL, tmp_path, "--mode", mode, "--bits", bits, "--group-size", group, "--threads", 2)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization"]
    assert settings == {"mode": mode, "bits": bits, "group_size": group}
    written, ours, theirs = tensors_of(tmp_path), 0, 0
    for name, weight in tensors_of(SMALL).items():
        if weight.ndim == 2:
            parts = [written.get(name.removesuffix("weight") + end) for end in ("weight", "scales", "biases")]
            ours += squared_error(weight, *(part for part in parts if part is not None), **settings)
            theirs += squared_error(weight, *mx.quantize(weight, **settings), **settings)
    assert ours < theirs or (mode == "mxfp8" and ours == theirs)


@pytest.mark.parametrize("name", ["qwen3_5_moe-mlx", "qwen4_exp-mlx"])
def test_experts_keep_their_places(ridge, tmp_path, name):
    """256 levels over six deviations lose 0.7% of a weight's size."""
    source = DATA / "tiny" / name
    assert "with the MTP head" in ridge("quantize", source, tmp_path, "--bits", 8).stdout
    before, after = (json.loads(ridge("info", model, "--json").stdout) for model in (source, tmp_path))
    assert before["parameters"] == after["parameters"]
    if name == "qwen3_5_moe-mlx":
        ours, theirs = (mlx_lm.utils.load_model(model)[0].layers[0].mlp.switch_mlp for model in (tmp_path, source))
        for projection in ("gate_proj", "up_proj", "down_proj"):
            old, new = theirs[projection], ours[projection]
            weight = mx.dequantize(old.weight, floats(old.scales), floats(old.biases), old.group_size, old.bits)
            error = squared_error(weight, new.weight, new.scales, new.biases, bits=8, group_size=new.group_size)
            assert error < 0.01**2 * weight.square().sum().item()


@pytest.mark.parametrize(
    "flags, words",
    [("--bits 7", "--bits"), ("--group-size 48", "--group-size"), ("--mode nvfp4 --bits 8", "only --bits 4")],
)
def test_wrong_calls(refusal, tmp_path, flags, words):
    assert words in refusal("quantize", SMALL, tmp_path, *flags.split(), status=2)


def test_never_replaces_anything(refusal, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for target in (tmp_path, tmp_path / "notes"):
        assert "new or empty folder" in refusal("quantize", SMALL, target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_failed_write_leaves_nothing(tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    call = [RIDGE, "quantize", SMALL, tmp_path / "out"]
    result = subprocess.run(call, preexec_fn=limit_files, restore_signals=False, capture_output=True, text=True)
    assert result.returncode == 1 and "out/model.safetensors: File too large" in result.stderr
    assert not list(tmp_path.iterdir())
