"""`ridge bench` against servers, its suites and its file of records. The grid in process is in test_measure.py."""

import json
import re
import signal
import subprocess
import threading
import time

import pytest
from conftest import RIDGE, TOY
from mock_server import MockServer, delta, ending, paced, prompt_tokens
from serving import wait_until

SMALL = ["--pp", 200, "--tg", 5, "--runs", 2]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def mock():
    with MockServer(paced()) as server:
        yield server


@pytest.fixture
def bench(ridge, tmp_path):
    """The timed runs' records. All records are in `bench.file`."""

    def run(*args, env=None, **options):
        env = {"no_proxy": "*", "RIDGE_API_KEY": ""} | (env or {})
        return lines(ridge("bench", *args, "--json", "--out", run.file, env=env, **options).stdout)

    run.file = tmp_path / "runs.jsonl"
    return run


@pytest.fixture
def groups(ridge, bench):
    return lambda: json.loads(ridge("report", bench.file, "--json").stdout)["groups"]


def test_default_grid_on_a_server(bench, mock, groups):
    records = bench("--url", mock.url.replace("//", "//someone:secret@") + "/?key=secret", "--api-key", "secret")
    assert [(r["batch"], r["run"]) for r in records] == [(b, run) for b in (1, 4) for run in range(3)]
    for r in records:
        assert r["prompt_tokens"] == pytest.approx(1024, rel=0.01) and r["generated_tokens"] == 128
        assert (r["model"], r["url"], r["cache_check"]) == ("mock.gguf", mock.url, "as meant")
        times = [request["chunk_ms"] for request in r["requests"]]
        assert [len(chunks) for chunks in times] == [128] * r["batch"]  # the opening event is no token
        assert r["e2e_s"] == pytest.approx(max(chunks[-1] for chunks in times) / 1e3, abs=1e-6)
    starts = [request["messages"][0]["content"][:12] for request in mock.requests]
    assert len(set(starts)) == len(starts)
    assert {request["authorization"] for request in mock.requests} == {"Bearer secret"}
    kept = bench.file.read_text()
    assert [r for r in lines(kept) if not r["warm_up"]] == records != lines(kept)
    assert "secret" not in kept and "someone" not in kept
    assert [group["n"] for group in groups()] == [3, 3]


def test_a_cache_hit_is_not_prefill(bench, mock, groups):
    timings = {"timings": {"prompt_per_second": 5000, "model": "/home/someone"}}
    mock.reply = lambda body: [delta(content="a"), timings, *ending(body, 1, cached=prompt_tokens(body) * 3 // 4)]
    for r in bench("--url", mock.url, *SMALL):
        assert r["prompt_tps"] == pytest.approx((r["prompt_tokens"] - r["cached_tokens"]) / r["ttft_s"], rel=1e-5)
        assert r["server_prompt_tps"] == 5000 and "model" not in r["requests"][0]["server_timings"]
    assert groups()[0]["flags"] == ["stopped_short", "not_cold"]


def comments_for_ever(body):
    while True:
        yield b": waiting\n\n"
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (lambda body: 500, "HTTP 500: no room in cache"),
        (lambda body: [delta(content="a")], "broke off"),
        (lambda body: [delta(content="a"), {"error": {"message": "out of memory"}}], "out of memory"),
        (lambda body: [b"data: {oops\n\n"], "broken event"),
        (lambda body: [b'{"choices": []}'], "did not stream"),
        (lambda body: ending(body, 0), "empty"),
        (lambda body: iter(lambda: delta(content="a"), None), "past max_tokens"),
    ],
)
def test_a_server_that_fails(bench, mock, groups, reply, words):
    mock.reply = reply
    records = bench("--url", mock.url, *SMALL, status=1)
    assert [(r["status"], r["generation_tps"]) for r in records] == [("failed", None)] * 2
    assert words in records[0]["error"]
    assert [(group["n"], group["failures"]) for group in groups()] == [(0, 2)]


def test_a_server_that_stalls(bench, mock):
    mock.reply = comments_for_ever
    (record,) = bench("--url", mock.url, "--timeout", 0.2, status=1)
    assert record["status"] == "failed" and "--timeout" in record["error"]


def test_an_interruption_is_kept(mock, tmp_path):
    release = threading.Event()

    def reply(body):
        yield delta(content="a")
        if body["max_tokens"] == 128:
            release.wait()
        yield from ending(body, 1)

    mock.reply = reply
    file = tmp_path / "runs.jsonl"
    file.write_text('{"format_version":1,"ridge_ver')
    with subprocess.Popen([RIDGE, "bench", "--url", mock.url, "--out", file], env={"no_proxy": "*"}) as process:
        wait_until(lambda: any(request["max_tokens"] == 128 for request in mock.requests))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 1
    release.set()
    cut, rest = file.read_text().split("\n", 1)
    assert cut.endswith("ridge_ver") and [r["status"] for r in lines(rest)] == ["ok", "ok", "interrupted"]


def programmer(body):
    """Edits rightly with seed 1, forgets a name with seed 2, and fails with seed 3."""
    ask = body["messages"][-1]["content"]
    file = re.match(r"Rename foo to amount.*?```python\n(.*)\n```$", ask, re.DOTALL)
    if not file:
        return [delta(content="```python\npass\n```"), *ending(body, 1)]
    edited = file[1].replace("foo", "amount", 2 if body["seed"] == 1 else 1)
    call = {"name": "write_file", "arguments": json.dumps({"path": "main.py", "content": edited + "\n"})}
    answer = delta(tool_calls=[{"function": call}]) if "tools" in body else delta(content=f"```python\n{edited}\n```")
    return 500 if body["seed"] == 3 else [answer, *ending(body, 1)]


def test_agent_suite(bench, mock, groups):
    mock.reply = programmer
    records = bench("--url", mock.url, "--suite", "agent", "--runs", 2, status=1)
    jobs = ["ask", "module", "edit", "edit_tool", "prefill_file", "prefill_codebase"]
    assert [r["job"] for r in records] == [job for job in jobs for _ in range(6 if "prefill" in job else 12)]
    for request in mock.requests[2:]:
        assert prompt_tokens(request) + request["max_tokens"] <= 4096
        assert (request["temperature"], request["top_p"], request["top_k"]) == (1, 0.95, 20)
        assert request["chat_template_kwargs"] == {"enable_thinking": False}
    assert ["speculative.n_max" in request for request in mock.requests[2:]] == [r["draft"] == "off" for r in records]
    edits = [group for group in groups() if group["job"].startswith("edit")]
    assert len(edits) == 4
    for group in edits:
        own = [r for r in records if (r["job"], r["draft"]) == (group["job"], group["conditions"]["draft"])]
        assert [r["correct"] for r in own] == [True, False, False] * 2 and own[1]["fault"].endswith("line 2")
        minutes = sum(r["elapsed_s"] for r in own) / 60
        assert group["tasks"] == {"checked": 6, "correct": 2, "correct_per_minute": pytest.approx(2 / minutes)}
        assert (group["n"], group["failures"], group["flags"]) == (4, 2, ["scaled_down"])


def test_code_is_run_only_when_asked(bench, mock, tmp_path):
    ran = tmp_path / "ran"
    mock.reply = lambda body: [delta(content=f"open({str(ran)!r}, 'w')"), *ending(body, 1)]
    for flags, verdict in [([], None), (["--run-code"], False)]:
        records = bench("--url", mock.url, "--suite", "tasks", "--runs", 1, *flags)
        assert {r["correct"] for r in records if r["job"].startswith("code")} == {verdict}
        assert ran.exists() == bool(flags)


def test_the_toy_edits_rightly_in_process(bench):
    records = bench(TOY, "--suite", "agent", "--context", 640, "--runs", 1, "--threads", 1, "--draft", "off")
    assert [r["correct"] for r in records if r["job"].startswith("edit")] == [True] * 6
    assert {r["stop_reason"] for r in records if r["job"].startswith("edit")} == {"stop"}


def test_depth_and_warm_runs_on_ridge(bench, server):
    work = ["--url", server.url, "--pp", 100, "--tg", 4, "--runs", 1]
    (deep,), (warm,) = bench(*work, "--depth", 200), bench(*work, "--warm", "--raw")
    assert deep["cached_tokens"] == pytest.approx(200, rel=0.25) and deep["cache_check"] == "as meant"
    assert sum(deep["requests"][0]["chunk_tokens"]) == deep["generated_tokens"] == 4
    assert (warm["cache"], warm["cache_check"], warm["prompt_tps"]) == ("warm", "as meant", None)


def test_a_depth_has_its_length_on_a_server_however_short_the_prompt(bench, mock):
    bench("--url", mock.url, "--depth", 8000, "--pp", 8, "--tg", 2, "--runs", 1)
    assert prompt_tokens(mock.requests[-1]) == pytest.approx(8008, rel=0.01)


def test_ladder_skips_what_does_not_fit(bench, ridge):
    options = ["--suite", "ladder", "--device", "cpu", "--threads", 1, "--pp", 4, "--tg", 3, "--runs", 1]
    toy, large = bench(TOY, "27B", *options, "--memory", "200M", env={"HF_HUB_OFFLINE": 1})
    assert (toy["status"], toy["draft"], toy["model"]) == ("ok", "off", TOY.name) and toy["read_bytes_per_second"] > 0
    assert (large["status"], large["model"]) == ("skipped", "Qwen3.5-27B") and "memory" in large["error"]
    assert str(TOY.parent) not in bench.file.read_text()
    assert "Qwen3.5-27B was skipped" in ridge("report", "--ladder", bench.file).stdout


def test_records_are_kept_without_being_asked(ridge, mock, tmp_path):
    ridge("bench", "--url", mock.url, *SMALL, env={"XDG_DATA_HOME": tmp_path, "no_proxy": "*"})
    assert len(lines((tmp_path / "ridge/bench.jsonl").read_text())) == 4


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ([], 2, "MODEL"),
        ([TOY, "--suite", "agent", "--pp", 5], 2, "--pp"),
        ([TOY, "--suite", "tasks", "--profile"], 2, "--profile"),
        (["--url", "localhost"], 1, "--url"),
        ([TOY, "--out", TOY], 1, "directory"),
    ],
)
def test_wrong_calls(refusal, args, status, words):
    assert words in refusal("bench", *args, status=status)
