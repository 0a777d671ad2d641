"""Serves a model whose experts lie on the host, on the simulated GPU."""

import json

import pytest
from conftest import RIDGE, TOY
from serving import Server

SIMULATOR = RIDGE.parent / "cuda-simulator"
LAYERS, EXPERTS, ACTIVE, EXPERT_BYTES = 4, 48, 2, 3 * 128 * 128 * 2

pytestmark = pytest.mark.skipif(not (SIMULATOR / "libridge-cuda.so").exists(), reason="needs the target `tests`")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    shape = {
        "model_type": "qwen3_moe",
        "hidden_size": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "num_experts": EXPERTS,
        "num_experts_per_tok": ACTIVE,
        "moe_intermediate_size": 128,
        "vocab_size": 256,
        "max_position_embeddings": 128,
    }
    path = tmp_path_factory.mktemp("moe") / "config.json"
    path.write_text(json.dumps(shape))
    return path


def test_a_host_that_pins_little_serves_and_records_its_traffic(ridge, config):
    """The limit holds the staging area of 32 MiB and the ring of 16, but not the first and 18 MiB of experts."""
    env = {"LD_LIBRARY_PATH": str(SIMULATOR), "RIDGE_SIMULATED_PINNABLE_MIB": "49"}
    load = ["--random-weights", "--quant", "bf16", "--device", "cuda", "--draft", "off", "--memory", "14M"]
    with Server(RIDGE, config, *load, "--expert-reuse", 0.5, "--threads", 1, env=env) as server:
        assert "not pinned" in server.log() and "of the experts on the GPU" in server.log()
        grid = ["--pp", 16, "--tg", 9, "--runs", 1, "--out", "/dev/null"]
        record = json.loads(ridge("bench", "--url", f"{server.url}/v1", "--raw", "--json", *grid).stdout)
    timings = record["requests"][0]["server_timings"]
    assert timings["expert_hits"] + timings["expert_misses"] == 8 * LAYERS * ACTIVE
    assert record["expert_hit_rate"] == pytest.approx(timings["expert_hits"] / (8 * LAYERS * ACTIVE))
    assert record["copied_bytes_per_token"] == timings["expert_misses"] * EXPERT_BYTES / 8 > 0
    assert 0 < record["cached_expert_share"] < 1 and record["link_bytes_per_second"] > 0


def test_real_weights_keep_their_routing(refusal):
    assert "only for --random-weights" in refusal("bench", TOY, "--expert-reuse", 0.5, "--out", "/dev/null")
