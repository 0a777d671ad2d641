"""Write tests/data/number_formats.safetensors: what MLX and numpy make of quantized matrices and 16-bit floats.

usage: python scripts/oracles/number_formats.py        (needs mlx and numpy)
"""

import itertools
from pathlib import Path

import mlx.core as mx
import numpy as np

OUT = Path(__file__).resolve().parents[2] / "tests/data/number_formats.safetensors"
FLOATS = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}


def matrices(rng: np.random.Generator) -> dict[str, mx.array]:
    """One matrix in every affine layout, each with the values that it then holds."""
    rows = rng.normal(0, 0.5, (4, 256))
    rows[1, ::50] *= 30  # outliers
    rows[2] = np.abs(rows[2]) + 2  # far from zero
    rows[3, :64], rows[3, 64:128] = 0, -0.75  # groups with no spread
    source = mx.array(rows).astype(mx.bfloat16)
    tensors = {"source": source}
    for bits, group, floats in itertools.product((4, 8), (32, 64, 128), FLOATS):
        codes, scales, biases = mx.quantize(source.astype(FLOATS[floats]), group, bits)
        values = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)
        parts = {"weight": codes, "scales": scales, "biases": biases, "values": values}
        tensors |= {f"{bits}.{group}.{floats}.{part}": array for part, array in parts.items()}
    return tensors


def halves(rng: np.random.Generator) -> dict[str, mx.array]:
    """Floats of every exponent, at and beside the ties of both formats, with the bits that each rounds them to."""
    edges = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x7FEFFF, 0x7FF000, 0x7FFFFF]
    bits = (np.arange(255)[:, None] << 23 | np.array(edges)).ravel()
    bits = np.concatenate([bits, rng.integers(100 << 23, 144 << 23, 500), [0x7F800000]])
    floats = (bits | rng.integers(0, 2, bits.size) << 31).astype(np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        f16 = floats.astype(np.float16)
    bf16 = mx.array(floats).astype(mx.bfloat16)
    return {
        "floats": mx.array(floats),
        "f16": mx.array(f16),
        "f16.widened": mx.array(f16.astype(np.float32)),
        "bf16": bf16,
        "bf16.widened": bf16.astype(mx.float32),
    }


def main() -> None:
    rng = np.random.default_rng(0)
    mx.save_safetensors(str(OUT), matrices(rng) | halves(rng))


if __name__ == "__main__":
    main()
