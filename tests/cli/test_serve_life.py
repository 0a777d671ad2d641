"""Start and end, hang-ups and limits. Stopping the worker holds a request still, so that nothing depends on speed."""

import contextlib
import json
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import DATA, RIDGE, ROOT, TOY, needs_proc, process_state
from serving import PATIENCE, events, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "def", "max_tokens": 200_000, "ignore_eos": True, "return_token_ids": True}
SHORT = ENDLESS | {"max_tokens": 2}


def is_gone(pid):
    return process_state(pid) in ("", "Z")


def load(server):
    return server.metric("vllm:num_requests_running"), server.metric("vllm:num_requests_waiting")


def is_closed(client):
    client.settimeout(PATIENCE)
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.fixture(scope="module")
def narrow(start_server):
    with start_server(TOY, "--parallel", 1, "--queue", 1, "--idle", 1) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reset", [False, True])
def test_a_hang_up_frees_queued_and_running_work(narrow, stream, reset):
    def hang_up(connection):
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        connection.close()

    running = narrow.send(COMPLETIONS, ENDLESS | {"stream": stream})
    wait_until(lambda: load(narrow) == (1, 0))
    queued = narrow.send(COMPLETIONS, ENDLESS | {"stream": stream})
    wait_until(lambda: load(narrow) == (1, 1))
    full = narrow.request(COMPLETIONS, SHORT)
    assert (full.status, full.headers["Retry-After"]) == (429, "1")
    hang_up(queued)
    wait_until(lambda: load(narrow) == (1, 0))
    running.sock.sendall(b"GET /health HTTP/1.1\r\n\r\n")  # a pipelined request must not hide the close behind it
    hang_up(running)
    wait_until(lambda: load(narrow) == (0, 0))
    assert narrow.instance()["active"] == narrow.metric("vllm:kv_cache_usage_perc") == 0


def test_a_hang_up_ends_a_prefill(narrow):
    generated = narrow.metric("vllm:generation_tokens_total")
    connection = narrow.send(COMPLETIONS, {"prompt": [7] * 200_000})
    wait_until(lambda: load(narrow) == (1, 0))
    connection.close()
    wait_until(lambda: load(narrow) == (0, 0))
    assert narrow.metric("vllm:generation_tokens_total") == generated


def test_a_stream_flows_during_a_long_prompt(start_server):
    with start_server(TOY, "--chunk", 8) as server:
        running = server.send(COMPLETIONS, ENDLESS)
        wait_until(lambda: server.metric("vllm:generation_tokens_total"))
        long = server.send(COMPLETIONS, {"prompt": [7] * 200_000})
        wait_until(lambda: load(server) == (2, 0))
        generated = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated + 20)
        assert server.metric("vllm:time_to_first_token_seconds_count") == 1
        running.close()
        long.close()


def test_waiting_is_kept_alive_and_idling_is_not(narrow):
    idlers = [socket.create_connection(("127.0.0.1", narrow.port)) for _ in range(2)]
    idlers[1].sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    running = narrow.send(COMPLETIONS, ENDLESS)
    wait_until(lambda: load(narrow) == (1, 0))
    queued = narrow.send(COMPLETIONS, SHORT | {"stream": True}).getresponse()
    with narrow.paused():
        assert any(line.startswith(b":") for line in queued)
    assert narrow.instance()["active"] == 2
    running.close()
    assert list(events(queued))[-1]["choices"][0]["finish_reason"] == "length"
    assert all(map(is_closed, idlers))


def test_a_client_that_does_not_read_is_dropped(start_server):
    tiny = DATA / "tiny" / "llama" / "config.json"
    template = DATA / "templates" / "qwen2.5.jinja"
    with start_server(tiny, "--random-weights", "--context", 32768, "--chat-template", template) as server:
        body = {"messages": [{"role": "user", "content": "a"}], "stream": True, "logprobs": True, "top_logprobs": 20}
        connection = server.send("/v1/chat/completions", body)
        wait_until(lambda: server.instance()["served"])
        assert server.metric("vllm:request_success_total", "abort") == 1
        connection.close()


def test_an_endless_pipeline_is_dropped(narrow):
    connection = narrow.send(COMPLETIONS, ENDLESS)
    with pytest.raises(ConnectionError):
        for _ in range(200):
            connection.sock.sendall(b"x" * (1 << 20))
    wait_until(lambda: load(narrow) == (0, 0))


@needs_proc
def test_connections_past_the_limit_wait(start_server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with start_server(TOY) as server, contextlib.ExitStack() as stack:
        descriptors = Path(f"/proc/{server.process.pid}/fd")
        before = len(os.listdir(descriptors))
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(1000)]
        late = server.send("/v1/models")
        wait_until(lambda: len(os.listdir(descriptors)) >= before + 1000)
        for _ in range(2):  # whole turns of the event loop
            clients[0].sendall(b"HEAD /health HTTP/1.1\r\n\r\n")
            assert b" 200 " in clients[0].recv(4096)
        assert "/v1/models" not in server.log()
        clients[1].close()
        assert late.getresponse().status == 200


def test_unavailable_while_loading(start_server, toy_copy):
    """Only the worker reads this file, and a pipe makes it wait."""
    pipe = toy_copy / "generation_config.json"
    pipe.unlink()
    os.mkfifo(pipe)
    with start_server(toy_copy, ready=False) as server:
        assert [server.request("/health").status, server.request(COMPLETIONS, SHORT).status] == [503, 503]
        assert server.instance()["state"] == "loading"
        (toy_copy / "plain").write_text("{}")
        with contextlib.suppress(BrokenPipeError), pipe.open("w") as writer:  # it may be opened more than once
            (toy_copy / "plain").replace(pipe)
            writer.write("{}")
        wait_until(lambda: server.request("/health").status == 200)


def test_a_signal_ends_the_loading(start_server, toy_copy):
    (toy_copy / "generation_config.json").unlink()
    os.mkfifo(toy_copy / "generation_config.json")
    with start_server(toy_copy, ready=False) as server:
        worker = server.instance()["pid"]
    assert is_gone(worker)


def test_a_failed_start_is_one_line(ridge, refusal, server):
    result = ridge("serve", TOY, "--port", 0, "--memory", "1M", "--device", "cpu", status=1)
    assert result.stderr.startswith("ridge: the model needs") and result.stderr.count("\n") == 1
    assert "--port" in refusal("serve", TOY, "--port", server.port)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_drains(start_server, number):
    with start_server(TOY, "--parallel", 1) as server:
        worker = server.instance()["pid"]
        with server.paused():
            open_requests = [server.send(COMPLETIONS, SHORT | {"stream": stream}) for stream in (False, True)]
            wait_until(lambda: server.instance()["active"] == 2)
            os.killpg(server.process.pid, number)
            wait_until(lambda: server.request("/health").status == 503)
            assert server.request(COMPLETIONS, SHORT).status == 503
        assert json.load(open_requests[0].getresponse())["usage"]["completion_tokens"] == 2
        assert open_requests[1].getresponse().read().endswith(b"data: [DONE]\n\n")
        server.process.wait(PATIENCE)
        assert is_gone(worker)


def test_a_second_signal_ends_at_once(start_server):
    with start_server(TOY, status=1) as server:
        worker = server.instance()["pid"]
        connection = server.send(COMPLETIONS, ENDLESS)
        wait_until(lambda: load(server) == (1, 0))
        server.process.terminate()
        wait_until(lambda: server.request("/health").status == 503)
        server.process.terminate()
        server.process.wait(PATIENCE)
        assert is_gone(worker) and is_closed(connection.sock)
        assert server.log().splitlines()[-1].startswith("ridge: stopped by a second signal")


def test_the_worker_never_outlives_the_server(start_server):
    with start_server(TOY, status=-signal.SIGKILL) as server:
        worker = server.instance()["pid"]
        os.kill(worker, signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: is_gone(worker))


def test_a_short_soak():
    soak = [sys.executable, ROOT / "scripts" / "soak.py", "--ridge", RIDGE, "--requests", "150", "--threads", "1"]
    result = subprocess.run([*soak, "--quant", "q4"], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
