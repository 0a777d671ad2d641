"""The MTP heads of Qwen3.5 with experts and of Flash-Next, transcribed from their formulas into NumPy, in f64.

A cell takes the trunk's h at one position and the token at the next. It is numbered by that token's position, and
cell 0 takes a zero h. Weights have Hugging Face's names without "mtp.", and a norm multiplies by 1 + w.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
BLOCK = 4


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max())
    return powers / float(powers.sum())


@dataclass
class Head:
    config: Any  # transformers' text config
    weights: dict[str, Array]  # with the trunk's embed_tokens.weight and lm_head.weight
    margin: float = np.inf  # the narrowest by which any expert or block has been chosen

    @property
    def lanes(self) -> int:
        return getattr(self.config, "hc_count", 1)

    def times(self, module: str, x: Array) -> Array:
        return x @ self.weights[module + ".weight"].T

    def norm(self, module: str, x: Array, groups: int = 1) -> Array:
        parts = x.reshape(*x.shape[:-1], groups, -1)
        scaled: Array = parts / np.sqrt((parts**2).mean(-1, keepdims=True) + self.config.rms_norm_eps)
        return scaled.reshape(x.shape) * (1 + self.weights[module + ".weight"])

    def rope(self, x: Array, position: int) -> Array:
        settings = self.config.rope_parameters
        n = int(self.config.head_dim * settings["partial_rotary_factor"]) // 2
        angles = position * settings["rope_theta"] ** (-np.arange(n) / n)
        turned = (x[..., :n] + 1j * x[..., n : 2 * n]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * n :]], -1)

    def best(self, scores: Array, n: int) -> list[int]:
        order = np.argsort(-scores)
        if n < len(scores):
            self.margin = min(self.margin, scores[order[n - 1]] - scores[order[n]])
        return [int(i) for i in order[:n]]

    def visible(self, x: Array) -> list[int]:
        c, module = self.config, "layers.0.self_attn.indexer."
        if self.lanes == 1 or len(x) < BLOCK:
            return list(range(len(x)))
        qk = self.times(module + "index_qk_proj", x).reshape(len(x), -1, c.indexer_head_dim)
        queries = self.rope(self.norm(module + "q_layernorm", qk[-1, :-1]), len(x) - 1)
        starts = range(0, len(x) - BLOCK + 1, BLOCK)
        keys = [self.rope(self.norm(module + "k_layernorm", qk[at : at + BLOCK, -1].mean(0)), at) for at in starts]
        scores = np.maximum(np.array(keys) @ queries.T, 0).sum(1) / np.sqrt(queries.size)
        chosen = self.best(scores, c.indexer_budget // BLOCK)
        return [BLOCK * block + i for block in chosen for i in range(BLOCK)] + list(range(BLOCK * len(keys), len(x)))

    def attention(self, x: Array) -> Array:
        """For the last of the cells."""
        c, module, seen = self.config, "layers.0.self_attn.", self.visible(x)
        k, v = (self.times(module + name, x).reshape(len(x), -1, c.head_dim) for name in ("k_proj", "v_proj"))
        keys = np.array([self.rope(self.norm(module + "k_norm", k[at]), at) for at in seen])
        heads = []
        for n, (q, gate) in enumerate(self.times(module + "q_proj", x[-1]).reshape(-1, 2, c.head_dim)):
            kv_head = n // (c.num_attention_heads // c.num_key_value_heads)
            scores = keys[:, kv_head] @ self.rope(self.norm(module + "q_norm", q), len(x) - 1) / np.sqrt(c.head_dim)
            heads.append(softmax(scores) @ v[seen, kv_head] * sigmoid(gate))
        return self.times(module + "o_proj", np.concatenate(heads))

    def mlp(self, module: str, x: Array) -> Array:
        features = silu(self.times(module + ".gate_proj", x)) * self.times(module + ".up_proj", x)
        return self.times(module + ".down_proj", features)

    def experts(self, x: Array) -> Array:
        logits = self.times("layers.0.mlp.gate", x)
        chosen = self.best(logits, self.config.num_experts_per_tok)
        routed: Array = softmax(logits[chosen]) @ np.array([self.mlp(f"layers.0.mlp.experts.{e}", x) for e in chosen])
        shared = self.mlp("layers.0.mlp.shared_expert", x)
        return routed + sigmoid(self.times("layers.0.mlp.shared_expert_gate", x)) * shared

    def mix(self, module: str, stream: Array) -> Array:
        n = self.norm(module + ".hc_norm", stream, self.lanes)
        low = silu(self.times(module + ".input_mix_weight_down", n) / self.lanes)
        gated = sigmoid(self.times(module + ".input_mix_weight_up", low)) * n
        mean: Array = gated.reshape(*n.shape[:-1], self.lanes, -1).mean(-2)
        return mean

    def inject(self, module: str, stream: Array, result: Array) -> Array:
        n = self.norm(module + ".hc_norm", stream, self.lanes)
        return (
            stream + np.outer(2 * sigmoid(self.times(module + ".block_inject_weight", n) / self.lanes), result).ravel()
        )

    def step(self, h: Array, tokens: list[int]) -> tuple[Array, Array]:
        """The last cell's logits, and the h that it leaves for the next."""
        e = self.norm("pre_fc_norm_embedding", self.weights["embed_tokens.weight"][tokens])
        n = self.norm("pre_fc_norm_hidden", h)
        if self.lanes == 1:
            cells = self.times("fc", np.concatenate([e, n], -1))
            x = cells[-1] + self.attention(self.norm("layers.0.input_layernorm", cells))
            x = self.norm("norm", x + self.experts(self.norm("layers.0.post_attention_layernorm", x)))
            return self.times("lm_head", x), x
        lanes = self.times("fc_hidden", n.reshape(len(n), self.lanes, -1)) + self.times("fc_embedding", e)[:, None]
        cells, first, second = lanes.reshape(n.shape), "layers.0.attn_hyper_connection", "layers.0.mlp_hyper_connection"
        x = self.inject(first, cells[-1], self.attention(self.mix(first, cells)))
        x = self.inject(second, x, self.experts(self.mix(second, x)))
        return self.times("lm_head", self.mix("hyper_connection_mixer", x)), x

    def draft(self, trunk_h: Array, tokens: list[int], drafts: list[int]) -> Array:
        """The logits from which each draft is drawn, after `tokens`. `trunk_h` is of all but the last of those."""
        h, rows = np.vstack([np.zeros(trunk_h.shape[1]), trunk_h]), []
        for depth in range(len(drafts)):
            logits, own = self.step(h, tokens + drafts[:depth])
            h = np.vstack([h, own])
            rows.append(logits)
        return np.array(rows)
