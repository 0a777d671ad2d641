"""`ridge info`, `bench` and `perplexity` on the toy model."""

import itertools
import json
import math

import pytest
from conftest import TOY, edit_json
from mock_hub import ID, MockHub
from safetensors import safe_open


def trunk_shapes():
    """Of the tensors that run: not the draft head's."""
    for shard in TOY.glob("*.safetensors"):
        with safe_open(shard, "numpy") as tensors:
            names = tensors.keys()
            yield from (tensors.get_slice(name).get_shape() for name in names if not name.startswith("mtp."))


MATRIX_WEIGHTS = sum(math.prod(shape) for shape in trunk_shapes() if len(shape) == 2)


@pytest.fixture
def result(ridge):
    return lambda *args, **options: json.loads(ridge(*args, "--json", **options).stdout)


def test_info(result, ridge):
    info = result("info", TOY, "--device", "cpu")
    assert info["parameters"] == sum(map(math.prod, trunk_shapes()))
    assert info["weight_bytes"] == info["weight_bytes_per_token"] == 2 * MATRIX_WEIGHTS  # the head is tied
    assert (info["layers"], info["hidden_size"], info["config_only"]) == (8, 256, False)
    assert info["attention"] == {"layers": 2, "heads": 2, "kv_heads": 1, "head_dim": 256}
    (cpu,) = info["devices"]
    scales = 3 * 2 * 4  # the CPU keeps one for each key and each value, of two layers and the MTP head
    assert cpu["fits"] and cpu["kv_bytes_per_token"] == 3 * 2 * 256 * 2 + scales  # layers, K and V, width, bytes
    assert cpu["state_bytes"] >= 6 * 4 * 128 * 128 * 4
    assert "2 layers, 2 query and 1 KV heads of 256" in ridge("info", TOY).stdout


def test_info_tells_the_context_that_a_run_gets(result, ridge):
    limit = ["--device", "cpu", "--memory", "100M"]
    context = result("info", TOY, *limit)["devices"][0]["context"]
    chat = ridge("run", TOY, "--max-tokens=1", "--context=262144", *limit, stdin="Hi\n")  # which keeps a cache
    assert f"only {context} tokens" in chat.stderr
    (cpu,) = result("info", TOY, *limit, "--memory", "1M")["devices"]
    assert not cpu["fits"] and "--quant" in cpu["reason"]


def test_info_downloads_no_weights(result, toy_q4, tmp_path):
    hub = MockHub({path.name: path.read_bytes() for path in toy_q4.iterdir()})
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_TOKEN": "", "no_proxy": "*"}
    remote = result("info", ID, env=env | {"HF_HUB_OFFLINE": 0})
    hub.stop()
    assert "config.json" in hub.downloaded() and not any(name.endswith(".safetensors") for name in hub.downloaded())
    assert not remote["config_only"]
    assert remote["weight_bytes"] == result("info", toy_q4)["weight_bytes"] == MATRIX_WEIGHTS * 4.5 / 8


def test_info_reads_the_quantization_of_a_lone_config(result, refusal, toy_copy):
    config = toy_copy / "config.json"
    edit_json(config, lambda c: c.update(quantization_config={"bits": 8, "group_size": 64}))
    assert result("info", config, "--quant", "q4")["weight_bytes"] == MATRIX_WEIGHTS * 8.5 / 8
    edit_json(config, lambda c: c.update(quantization_config={"bits": 4, "quant_method": "hqq"}))
    assert "hqq" in refusal("info", config)
    edit_json(config, lambda c: c.update(quantization={"bits": 7, "group_size": 64}))
    assert f"{config}: 7-bit" in refusal("info", config)


def test_bench_records(ridge):
    lists = ["--depth", "0,70", "--pp", "5,33", "--tg", "1,6", "--batch", "1,3"]
    output = ridge("bench", TOY / "config.json", "--random-weights", *lists, "--runs", 2, "--threads", 1, "--json")
    records = [json.loads(line) for line in output.stdout.splitlines()]
    keys = ["depth", "prompt_tokens", "generated_tokens", "batch", "run"]
    assert [tuple(r[key] for key in keys) for r in records] == list(
        itertools.product((0, 70), (5, 33), (1, 6), (1, 3), (0, 1))
    )
    for r in records:
        assert (r["status"], r["format_version"], r["random_weights"], r["threads"]) == ("ok", 1, True, 1)
        assert r["weight_bytes_per_token"] == MATRIX_WEIGHTS * 4.5 / 8
        assert (r["generation_tps"] is None) == (r["generated_tokens"] == 1)
        assert 0 < r["ttft_s"] <= r["e2e_s"] and r["peak_host_memory_bytes"] > 0
        if r["batch"] == 1:
            assert r["prompt_tps"] == pytest.approx(r["prompt_tokens"] / r["ttft_s"], rel=1e-5)
            decode = (r["generated_tokens"] - 1) / (r["generation_tps"] or 1)
            assert r["ttft_s"] + decode == pytest.approx(r["e2e_s"], rel=1e-5)


def test_a_batch_of_short_requests_keeps_its_depth(ridge):
    records = ridge("bench", TOY, "--depth", 20, "--pp", 1, "--tg", 40, "--batch", 16, "--json").stdout.splitlines()
    assert [json.loads(record)["cached_tokens"] for record in records] == [20] * 3


def test_bench_table_and_profile(ridge):
    heading, table, *profiles = ridge("bench", TOY, "--pp", 8, "--tg", 3, "--profile").stdout.split("\n\n")
    assert "bf16" in heading and table.splitlines()[1].split()[:4] == ["0", "8", "3", "1"]
    assert len(profiles) == 2
    for profile in profiles:
        *ops, limits = map(str.split, profile.splitlines()[2:])
        head = [float(cell) for row in ops if row[0] == "head" for cell in row[3:]]
        for rate, share, limit in zip(head[::2], head[1::2], map(float, limits[-2:]), strict=True):
            assert share == pytest.approx(100 * rate / limit, abs=0.06 + (6 + 0.06 * share) / limit)
        shares = {row[0]: row[2] for row in ops}
        assert {"deltanet", "attention", "mlp.down", "head"} <= shares.keys()
        assert sum(float(share) for share in shares.values() if share != "-") == pytest.approx(100, abs=1)


def test_perplexity_against_itself_and_against_fewer_bits(result):
    call = ["perplexity", TOY, __file__, "--against", TOY, "--max-tokens", 301, "--window", 150]
    same, q8, q4 = (result(*call, *quant) for quant in ([], ["--quant=q8"], ["--quant=q4"]))
    assert (same["tokens"], same["predicted_tokens"]) == (301, 2 * 149)
    assert (same["kl_divergence"], same["top1_agreement"]) == (0, 1)
    assert same["perplexity"] == same["against_perplexity"] == q4["against_perplexity"] != q4["perplexity"]
    assert 0 < q8["kl_divergence"] < q4["kl_divergence"] and q4["top1_agreement"] < 1


def test_perplexity_against_another_tokenizer(refusal, toy_copy):
    edit_json(toy_copy / "tokenizer.json", lambda tokenizer: tokenizer["model"].update(merges=[]))
    assert "same tokenizer" in refusal("perplexity", TOY, __file__, "--against", toy_copy)
