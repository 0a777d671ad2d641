"""The files in deploy/: HAProxy as configured there, in front of two servers."""

import contextlib
import copy
import itertools
import os
import shlex
import shutil
import socket
import subprocess

import pytest
from conftest import ROOT, TOY
from serving import PATIENCE, events, wait_until

CHAT = "/v1/chat/completions"
HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")


@contextlib.contextmanager
def proxy_for(one, two):
    """A client like `one` whose requests go through HAProxy."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = {"RIDGE_ONE": f"127.0.0.1:{one.port}", "RIDGE_TWO": f"127.0.0.1:{two.port}"}
        env = os.environ | addresses | {"RIDGE_LISTEN": f"fd@{listener.fileno()}"}
        command = [HAPROXY, "-db", "-f", ROOT / "deploy" / "haproxy.cfg"]
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process:
            front = copy.copy(one)
            front.port = listener.getsockname()[1]
            listener.close()
            try:
                yield front
            finally:
                process.kill()


def chat(topic, turns, **more):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Topic {topic}"}]
    messages += [{"role": "assistant", "content": "OK."}, {"role": "user", "content": "Go on."}] * turns
    return {"messages": messages, "max_tokens": 1} | more


@pytest.mark.skipif(not HAPROXY, reason="needs haproxy")
def test_haproxy_keeps_conversations_together_and_survives_a_stop(start_server):
    options = [TOY, "--quant", "q4"]
    with start_server(*options) as one, start_server(*options) as two, proxy_for(one, two) as front:

        def server_of(body, headers=None):
            before = one.instance()["served"]
            assert front.request(CHAT, body, headers).status == 200
            return one if one.instance()["served"] > before else two

        homes = [server_of(chat(topic, 0)) for topic in range(8)]
        assert one in homes and two in homes
        assert [server_of(chat(topic, 1)) for topic in range(8)] == homes
        assert len({server_of(chat(topic, 0), {"X-Claude-Code-Session-Id": "s"}) for topic in range(8)}) == 1

        # Every token that a server has sent arrives while it is held still, so nothing on the way waits for more.
        before = one.metric("vllm:generation_tokens_total")
        endless = {"prompt": "def", "ignore_eos": True, "stream": True, "return_token_ids": True}
        key = {"prompt_cache_key": f"Topic {homes.index(one)}"}
        connection = front.send("/v1/completions", endless | {"logit_bias": {"40": 100}} | key)
        stream = (token for event in events(connection.getresponse()) for token in event["choices"][0]["token_ids"])
        wait_until(lambda: one.metric("vllm:generation_tokens_total") > before)
        with one.paused():
            sent = int(one.metric("vllm:generation_tokens_total") - before)
            assert list(itertools.islice(stream, sent)) == [40] * sent

        one.process.terminate()
        wait_until(lambda: one.request("/health").status == 503)
        assert [front.request(CHAT, chat(topic, 2)).status for topic in range(8)] == [200] * 8
        assert len(list(itertools.islice(stream, 50))) == 50
        stream.close()
        connection.close()
        assert one.process.wait(PATIENCE) == 0
        assert [front.request(CHAT, chat(topic, 3)).status for topic in range(8)] == [200] * 8


def test_the_unit_and_its_settings_start_a_server(start_server, tmp_path):
    unit = (ROOT / "deploy" / "ridge.service").read_text()
    _, command, *options = shlex.split(unit.partition("ExecStart=")[2].splitlines()[0])
    settings = tmp_path / "models.conf"
    settings.write_text((ROOT / "deploy" / "models.conf").read_text().replace("Qwen/Qwen3.5-4B", str(TOY)))
    options[options.index("--settings") + 1] = settings
    options[options.index("--host") + 1] = "127.0.0.1"
    with start_server(None, *options, env={"HF_HUB_CACHE": str(tmp_path), "HOME": str(tmp_path)}) as server:
        wait_until(lambda: server.request("/health").status == 200)
        assert (command, server.json(CHAT, chat(0, 0, model="any"))["model"]) == ("serve", TOY.name)
