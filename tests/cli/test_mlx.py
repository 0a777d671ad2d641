"""The mlx back end as a whole. Its ops are checked by backend_test, and whole models by logits_test."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import DATA, RIDGE, ROOT, TOY
from serving import Server, wait_until

PRELOAD = RIDGE.parent / "libmlx_preload.so"
CASES = json.loads((TOY / "expected.json").read_text())["cases"]
ECHO = ["run", TOY, "Repeat this exactly:\nHello there", "--device", "mlx", "--think", "off", "--temperature", 0]
UNTIMED = ["--context", 4096]  # too short for loading to time paged attention, which the simulator would always lose

needs_mlx = pytest.mark.skipif(not (RIDGE.parent / "libridge-mlx.so").exists(), reason="built without MLX")
needs_preload = pytest.mark.skipif(not PRELOAD.exists(), reason="needs MLX's Linux build and the target `tests`")
needs_clang = pytest.mark.skipif(not (shutil.which("clang") or shutil.which("clang-14")), reason="needs clang")


@pytest.fixture(scope="module")
def metal(tmp_path_factory):
    """The environment in which Metal is simulated."""
    return {"LD_PRELOAD": PRELOAD, "SIMULATED_METAL": tmp_path_factory.mktemp("kernels"), "MLX_DISABLE_COMPILE": 1}


def test_a_build_without_it_names_the_option(tmp_path):
    result = subprocess.run([shutil.copy(RIDGE, tmp_path), *map(str, ECHO)], capture_output=True, text=True)
    assert result.returncode == 1 and "-DRIDGE_MLX=ON" in result.stderr


@needs_mlx
def test_8_bit_kv_gives_the_reply_and_auto_picks_it_in_little_memory(ridge):
    assert ridge(*ECHO, "--kv", "q8").stdout == "Hello there\n"
    (device,) = json.loads(ridge("info", TOY, "--device", "mlx", "--memory", "256M", "--json").stdout)["devices"]
    assert device["kv_type"] == "q8"


def complete(server, case):
    body = {"prompt": case["prompt_ids"], "max_tokens": len(case["output_ids"]), "temperature": 0}
    return server.json("/v1/completions", body | {"presence_penalty": 0, "return_token_ids": True})


@needs_mlx
def test_a_batch_with_drafts_gives_the_expected_tokens():
    cases = sorted(CASES, key=lambda case: len(case["prompt_ids"]) + len(case["output_ids"]))[:2]

    with Server(RIDGE, TOY, "--device", "mlx", "--draft", "mtp") as server, ThreadPoolExecutor(len(cases)) as pool:
        with server.paused():
            replies = pool.map(complete, [server] * len(cases), cases)
            wait_until(lambda: server.instance()["active"] == len(cases))
        replies = list(replies)
    assert [reply["choices"][0]["token_ids"] for reply in replies] == [case["output_ids"] for case in cases]
    assert any(reply["timings"]["draft_n_accepted"] for reply in replies)


@pytest.mark.skipif(os.environ.get("RIDGE_TEST_DEVICE") != "mlx", reason="for a GPU, with RIDGE_TEST_DEVICE=mlx")
@pytest.mark.parametrize("draft, kv", [("mtp", "bf16"), ("dflash", "bf16"), ("ngram", "bf16"), ("mtp", "q8")])
def test_all_cases_with_drafts_in_a_batch_and_from_the_cache(start_server, draft, kv):
    drafter = ["--drafter", DATA / "toy-qwen3.5-dflash"] if draft == "dflash" else []
    with start_server(TOY, "--draft", draft, *drafter, "--kv", kv, "--parallel", len(CASES), *UNTIMED) as server:
        together = server.together(complete, CASES)
        alone = [complete(server, case) for case in CASES]
        assert "failed its check" not in server.log()
    for replies in together, alone:
        assert [reply["choices"][0]["token_ids"] for reply in replies] == [case["output_ids"] for case in CASES]
        assert any(reply["timings"]["draft_n_accepted"] for reply in replies)
    assert all(reply["timings"]["cache_n"] for reply in alone)


@needs_preload
def test_the_metal_kernels_pass_their_checks_and_run(ridge, metal, tmp_path):
    result = ridge(*ECHO, *UNTIMED, env=metal | {"GRAPH_LOG": tmp_path / "log"})
    assert result.stdout == "Hello there\n" and "Metal" not in result.stderr
    assert {"deltanet", "paged_attention"} <= set((tmp_path / "log").read_text().split())


def run_simulated(metal, program, *args, **env):
    env = {name: str(value) for name, value in (os.environ | metal | env | {"RIDGE_TEST_DEVICE": "mlx"}).items()}
    return subprocess.run([RIDGE.parent / program, *args], env=env, capture_output=True, text=True)


@needs_preload
@pytest.mark.parametrize("check", ["drafter: ragged", "q8 KV: heads of 64", "dflash: version 1"])
def test_paged_attention_agrees_with_the_reference(metal, check):
    result = run_simulated(metal, "backend_test", "--medium", check)
    assert result.returncode == 0 and result.stdout.startswith("passed"), result.stdout + result.stderr


@needs_preload
def test_paged_attention_copies_no_kv(metal):
    result = run_simulated(metal, "mlx_memory_test")
    assert result.returncode == 0, result.stderr


@needs_preload
@pytest.mark.parametrize(
    "check, edit, complaint",
    [
        ("attention 64, group 1", "tile[3] + start /=>tile[3] + begin /", "it is off by"),
        ("attention 64, group 1", "kv + group=>kv - 4 + group", "outside every buffer"),
        ("deltanet, sigmoid gate", "threadgroup_barrier(=>(void)(", "depends on the order of threads"),
        pytest.param("attention 64, group 1", "const device int *=>const int *", "__private", marks=needs_clang),
    ],
)
def test_the_simulator_finds_a_planted_fault(metal, check, edit, complaint):
    result = run_simulated(metal, "backend_test", "--small", check, SIMULATED_EDIT=edit)
    assert result.returncode == 1 and complaint in result.stdout + result.stderr


@needs_preload
def test_a_kernel_that_does_not_compile_is_set_aside(ridge, metal):
    result = ridge(*ECHO, *UNTIMED, env=metal | {"SIMULATED_EDIT": "const int lane=>const int"})
    assert result.stdout == "Hello there\n" and "a Metal kernel failed its check (DeltaNet: error" in result.stderr


@needs_preload
def test_an_exception_becomes_an_error(refusal, metal):
    assert "MLX: simulated fault" in refusal(*ECHO, *UNTIMED, env=metal | {"SIMULATED_FAULT": "throw"})


@needs_preload
def test_the_faster_attention_is_remembered(ridge, metal, tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 1}
    config = changed_copy(DATA / "tiny" / "llama", tmp_path, max_position_embeddings=16384, vocab_size=256, **heads)
    quick = {"SIMULATED_EDIT": "split >= n_splits=>split >= n_splits || n_splits > 4"}  # the timed launches do nothing

    def takes_kernel():
        log = tmp_path / "log"
        log.unlink(missing_ok=True)
        call = ("run", config, "ab", "--random-weights", "--quant=bf16", "--device=mlx", "--max-tokens=2")
        ridge(*call, env=metal | quick | {"GRAPH_LOG": log, "XDG_CACHE_HOME": tmp_path})
        return "paged_attention" in log.read_text()

    takes_kernel()
    files = list((tmp_path / "ridge" / "timings").iterdir())
    assert len(files) == 6
    for kernel, plain in [(1, 2), (2, 1)]:
        for file in files:
            file.write_text(f"{kernel} {plain}\n")
        assert takes_kernel() == (kernel < plain)


@needs_preload
def test_a_step_is_one_graph_whatever_the_context(ridge, tmp_path):
    for context in ("1024", "262144"):
        env = {"LD_PRELOAD": PRELOAD, "GRAPH_LOG": tmp_path / context}
        ridge(
            "run", TOY, "a b", "--raw", "--device=mlx", "--draft=off", "--max-tokens=4", "--context", context, env=env
        )
    graphs = (tmp_path / "1024").read_text().splitlines()
    assert len(graphs) == 4 and graphs == (tmp_path / "262144").read_text().splitlines()


@needs_preload
def test_a_step_has_no_more_primitives_than_in_mlx_lm(toy_q4, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    script = [sys.executable, ROOT / "scripts" / "compare_mlx.py", toy_q4, "--graphs", "--ridge", RIDGE]
    name, ours, theirs = subprocess.run(script, check=True, capture_output=True, text=True).stdout.split()[-3:]
    assert name == "all" and int(theirs) / 2 < int(ours) <= int(theirs)


def changed_copy(source, folder, **settings):
    """A config for random weights."""
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@needs_preload
@pytest.mark.parametrize(
    "rows, fault, calls",
    [
        (14, "", ["8 fused", "6 fused"]),
        (14, "vector", ["4 fused", "4 fused", "4 fused", "2 fused"]),
        (1500, "", ["1500 fused"]),
        (1500, "vector", ["1398 unfused", "102 unfused"]),  # 2^27 scores of 64 heads
    ],
)
def test_attention_is_cut_only_where_mlx_has_no_fused_kernel(ridge, tmp_path, rows, fault, calls):
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 2, "num_hidden_layers": 1}
    config = changed_copy(DATA / "tiny" / "llama", tmp_path, max_position_embeddings=2048, vocab_size=256, **heads)
    env = {"LD_PRELOAD": PRELOAD, "ATTENTION_LOG": tmp_path / "log", "SIMULATED_FAULT": fault}
    ridge("run", config, "a" * rows, "--random-weights", "--quant=bf16", "--device=mlx", "--max-tokens=1", env=env)
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(calls)


@needs_preload
def test_long_command_buffers_are_for_experts_and_have_prefill_run_block_by_block(ridge, metal, tmp_path):
    def run(name, **env):
        log = tmp_path / f"{name}{len(env)}"
        config = changed_copy(DATA / "tiny" / name, tmp_path, vocab_size=256)
        call = ("run", config, "ab" * 50, "--random-weights", "--quant=bf16", "--device=mlx", "--max-tokens=1")
        reply = ridge(*call, "--temperature=0", "--json", "--logprobs=3", env=metal | env | {"GRAPH_LOG": log})
        return len(log.read_text().splitlines()), json.loads(reply.stdout)["logprobs"]

    graphs, logprobs = run("qwen3_moe")
    assert graphs > 1 and run("qwen3_moe", MLX_MAX_MB_PER_BUFFER=40) == (1, logprobs)
    assert run("qwen3")[0] == 1


@needs_mlx
def test_info_gives_the_size_of_converted_weights_and_loading_tells_of_them(ridge):
    def size(device, quant):
        call = ("info", TOY, "--random-weights", "--quant", quant, "--device", device, "--json")
        return json.loads(ridge(*call).stdout)["weight_bytes"]

    weights = size("cpu", "bf16") / 2
    assert [8 * size("mlx", quant) / weights for quant in ("q4_k", "q6_k", "iq4_xs", "nvfp4")] == [5, 8.5, 7, 4.5]
    call = ("run", TOY, "a", "--random-weights", "--device=mlx", "--draft=off", "--max-tokens=1", "--quant")
    assert "requantized" in ridge(*call, "q6_k").stderr and "requantized" not in ridge(*call, "q4_k").stderr


@pytest.mark.parametrize("macos, platform", [("14.7", 14), ("15.6.1", 15), ("26.1", 15), ("26.2", 26), ("26.10", 26)])
def test_the_wheel_with_the_m5s_kernels_is_fetched_where_it_runs(tmp_path, macos, platform):
    for name, line in {"uname": "Darwin arm64", "sw_vers": macos, "python3": "$*"}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{line}"\n')
        (tmp_path / name).chmod(0o755)
    call, env = [ROOT / "scripts" / "fetch_mlx.sh", tmp_path], {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    first, again = (subprocess.run(call, env=env, check=True, capture_output=True, text=True).stdout for _ in "12")
    assert f"--platform macosx_{platform}_0_arm64 " in first and again == ""
