"""Instances that die or stall, and the requests that they had. The test plays the fault, by a signal."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
from conftest import RIDGE, ROOT, TOY, needs_proc
from serving import events, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "def", "ignore_eos": True, "return_token_ids": True, "stream": True, "seed": 1, "temperature": 1}
LONG_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 100_000}
SHAPED = ENDLESS | {
    "prompt": None,
    "messages": [{"role": "user", "content": "Say 1 forever"}],
    "thinking_budget": 3,
    "response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": LONG_LIST}},
}


def token_ids(connection):
    for event in events(connection.getresponse()):
        yield from event["choices"][0]["token_ids"]


def generated(server):
    return int(server.metric("vllm:generation_tokens_total"))


def kill(server, number=signal.SIGKILL):
    before = server.instance()
    os.kill(before["pid"], number)
    wait_until(lambda: server.instance()["restarts"] > before["restarts"] and server.instance()["state"] == "ready")


@pytest.fixture(scope="module")
def fragile(start_server):
    with start_server(TOY, "--quant", "q4") as server:
        yield server


@pytest.mark.parametrize(
    "path, body",
    [(COMPLETIONS, ENDLESS | {"presence_penalty": 2, "frequency_penalty": 1}), (CHAT, SHAPED)],
    ids=["penalties", "grammar"],
)
def test_a_reply_goes_on_as_if_nothing_had_happened(fragile, path, body):
    start, resumed = generated(fragile), fragile.metric("ridge:request_resumptions_total")
    connection = fragile.send(path, body)
    stream = token_ids(connection)
    ids = list(itertools.islice(stream, 20))
    kill(fragile)
    ids += itertools.islice(stream, generated(fragile) - start)
    stream.close()
    connection.close()
    assert fragile.metric("ridge:request_resumptions_total") == resumed + 1
    assert ids == list(token_ids(fragile.send(path, body | {"max_tokens": len(ids)})))


def test_a_request_in_three_crashes_fails_alone(fragile):
    """The long prompt never gets as far as a token, so each crash counts against it, and none against the stream."""
    bystander = fragile.send(COMPLETIONS, ENDLESS | {"stream": False})
    culprit = fragile.send(COMPLETIONS, {"prompt": [7] * 200_000})
    wait_until(lambda: fragile.instance()["active"] == 2)
    for active in [2, 1]:
        before = generated(fragile)
        wait_until(lambda: generated(fragile) > before)  # noqa: B023
        kill(fragile)
        assert fragile.instance()["active"] == active
    kill(fragile)
    refusal = culprit.getresponse()
    assert (refusal.status, refusal.headers["X-Should-Retry"]) == (500, "false")
    assert b"signal 9" in refusal.read()
    before = generated(fragile)
    wait_until(lambda: generated(fragile) > before)
    bystander.close()


def test_an_instance_that_cannot_start_again_keeps_trying(start_server, toy_copy):
    with start_server(toy_copy, "--quant", "q4") as server:
        (toy_copy / "config.json").rename(toy_copy / "away")
        os.kill(server.instance()["pid"], signal.SIGKILL)
        refused = server.request(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
        assert refused.status == 503 and "config.json" in refused.json()["error"]["message"]
        assert server.request("/health").status == 503
        wait_until(lambda: server.instance()["state"] == "restarting")
        (toy_copy / "away").rename(toy_copy / "config.json")
        wait_until(lambda: server.request("/health").status == 200)
        assert server.json(COMPLETIONS, {"prompt": "a", "max_tokens": 1})["usage"]["completion_tokens"] == 1


def test_a_worker_that_is_killed_in_its_first_load_is_started_again_a_few_times(start_server, toy_copy, tmp_path):
    """Only the worker reads this file, and a pipe makes it wait."""
    config, body = toy_copy / "generation_config.json", {"model": "late", "prompt": "a", "max_tokens": 1}
    (tmp_path / "s").write_text(f"version = 1\n[{toy_copy}]\nalias = late\n")

    def kill_loader(restarts):
        wait_until(lambda: [(i["state"], i["restarts"]) for i in server.instances()] == [("loading", restarts)])
        os.kill(server.instance()["pid"], signal.SIGKILL)

    with start_server(TOY, "--settings", tmp_path / "s", "--quant", "q4") as server:
        wait_until(lambda: server.request("/health").status == 200)
        server.json("/models/unload", {})
        config.write_text("{")
        refused = server.request(COMPLETIONS, body)
        assert refused.status == 503 and config.name in refused.json()["error"]["message"]
        assert "restarting" not in server.log()
        wait_until(lambda: not server.instances())
        model = server.json("/status")["models"][1]
        assert model["state"] == "unloaded" and config.name in model["error"]

        config.unlink()
        os.mkfifo(config)
        waiting = server.send(COMPLETIONS, body)
        for restarts in range(5):
            kill_loader(restarts)
        refused = waiting.getresponse()
        assert refused.status == 503 and b"signal 9" in refused.read()

        waiting = server.send(COMPLETIONS, body)
        wait_until(server.instances)
        pid = server.instance()["pid"]
        os.kill(pid, signal.SIGSTOP)
        config.unlink()
        os.kill(pid, signal.SIGKILL)
        assert waiting.getresponse().status == 200
        assert server.instance()["restarts"] == 1


def test_a_suspended_worker_does_not_hold_up_the_exit(start_server):
    with start_server(TOY, "--quant", "q4", "--stall", 1) as server:
        os.kill(server.instance()["pid"], signal.SIGSTOP)


@needs_proc
def test_a_worker_that_hangs_is_restarted_though_its_client_gave_up(start_server):
    """A tracer holds it still, which its parent cannot tell from a hang."""
    seize, interrupt = 0x4206, 0x4207
    with start_server(TOY, "--quant", "q4", "--stall", 2) as server:
        pid = server.instance()["pid"]
        if any(ctypes.CDLL(None).ptrace(request, pid, None, None) for request in (seize, interrupt)):
            pytest.skip("this system does not allow tracing")
        os.waitpid(pid, 0)
        threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()  # a tracer must reap before the parent
        connection = server.send(COMPLETIONS, ENDLESS)
        wait_until(lambda: server.instance()["active"])
        connection.close()
        wait_until(lambda: "made no progress for 2 s" in server.log())


def test_a_short_soak_with_faults():
    soak = [sys.executable, ROOT / "scripts" / "soak.py", "--ridge", RIDGE, "--faults", "2", "--replicas", "2"]
    options = ["--threads", "1", "--quant", "q4", "--stall", "2"]
    result = subprocess.run([*soak, *options], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SIGSTOP" in result.stdout and "SIGKILL" in result.stdout
