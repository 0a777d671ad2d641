"""For soak.py: agents hold conversations with the toy model while its instances are killed and suspended.

Every conversation is first held undisturbed. Each later reply must be that one exactly.
"""

import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from serving import Server, events, footprint, wait_until

AGENTS = 3  # that talk at once
SYSTEM = "You are a coding agent. Work in small steps, and say what you did. " * 12
WORDS = ["count", "total", "value", "result", "data", "item", "index", "name", "path", "text", "size", "key", "node"]
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
LIST_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 20}

# Members of any API's reply that hold what the model said, and those that hold how it ended.
PIECES = {"content", "text", "reasoning_content", "thinking", "delta", "arguments", "partial_json", "input"}
ENDINGS = {"finish_reason", "stop_reason", "completion_tokens", "output_tokens", "status", "error"}

Request = tuple[str, dict[str, Any]]
Gist = dict[str, str]


def conversation(rng: random.Random) -> Iterator[Request]:
    """A tool round, and then a request whose text depends on state that a lost instance takes with it."""
    path = f"src/{rng.choice(WORDS)}.py"
    code = "\n".join(f"{rng.choice(WORDS)} = {rng.choice(WORDS)} + {rng.randrange(99)}" for _ in range(5))
    call = {"id": "1", "type": "function", "function": {"name": "read_file", "arguments": json.dumps({"path": path})}}
    tools = [{"type": "function", "function": {"name": "read_file", "parameters": PATH_SCHEMA}}]
    history: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Read {path}"}]
    chat = {"messages": history, "tools": tools, "max_tokens": 100}
    yield "/v1/chat/completions", chat | {"tool_choice": rng.choice(["auto", "required"])}
    results = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": code}]
    yield "/v1/chat/completions", chat | {"messages": history + results, "thinking_budget": rng.choice([-1, 5])}

    task = f"Write a Python function that adds {rng.choice(WORDS)} to {rng.choice(WORDS)}"
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "min_tokens": 50}
    asked = {"messages": [{"role": "user", "content": task}], "max_tokens": 70} | penalties
    shaped = {"type": "json_schema", "json_schema": {"name": "list", "schema": LIST_SCHEMA}}
    last: list[Request] = [
        ("/v1/messages", asked | {"system": SYSTEM}),
        ("/v1/responses", {"instructions": SYSTEM, "input": task, "max_output_tokens": 70} | penalties),
        ("/v1/completions", {"prompt": code, "max_tokens": 70, "stop": ["zzz"]} | penalties),
        ("/v1/chat/completions", asked | {"response_format": shaped, "reasoning_effort": "none"}),
    ]
    yield rng.choice(last)


def gather(value: Any, gist: Gist) -> None:
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    for key, member in members:
        if key in PIECES and isinstance(member, str) and member:
            gist[key] += member
        elif key in ENDINGS and member:
            gist[key] = str(member)
        else:
            gather(member, gist)


def talk(server: Server, script: str) -> list[Gist]:
    """What the server says in one conversation, without the ids, times and keep-alives that differ between runs."""
    rng = random.Random(script)
    gists = []
    for path, body in conversation(rng):
        stream = rng.random() < 0.7
        connection = server.send(path, body | {"stream": stream, "temperature": 1, "seed": rng.randrange(1 << 30)})
        response = connection.getresponse()
        gist: Gist = defaultdict(str, http=str(response.status))
        for event in events(response) if stream else [json.load(response)]:
            if event.get("type") != "response.in_progress":  # this keep-alive repeats the finished items
                gather(event, gist)
        connection.close()
        gists.append(dict(gist))
    return gists


def strike(server: Server, rng: random.Random, talks: list[Future[list[Gist]]]) -> str:
    """Some way into the talks, signals an instance, a busy one if there is any, and waits for its successor."""
    due = server.metric("vllm:generation_tokens_total") + rng.randrange(200)
    wait_until(lambda: server.metric("vllm:generation_tokens_total") >= due or all(talk.done() for talk in talks))
    wait_until(lambda: all(instance["pid"] for instance in server.instances()))
    victim = max(server.instances(), key=lambda instance: (instance["active"] > 0, rng.random()))
    number = rng.choice([signal.SIGKILL, signal.SIGSTOP])
    os.kill(victim["pid"], number)
    wait_until(lambda: server.instances()[victim["replica"]]["restarts"] > victim["restarts"])
    return number.name


def soak_with_faults(server: Server, n_faults: int, minutes: float, seed: int) -> bool:
    """Agents talk in waves, evenly spread over the time, and each wave suffers one fault or two."""
    rng = random.Random(seed)
    scripts = [f"{seed} {index}" for index in range(max(AGENTS, n_faults // 4))]
    expected = {script: talk(server, script) for script in scripts}
    assert all(gist["http"] == "200" and "error" not in gist for gists in expected.values() for gist in gists), expected
    signals: Counter[str] = Counter()
    n_requests = n_wrong = 0
    began = time.monotonic()
    print(f"{'seconds':>8} {'faults':>6} {'requests':>8} {'wrong':>5} {'server':>21} {'each worker':>21}")
    with ThreadPoolExecutor(AGENTS) as agents:
        while signals.total() < n_faults:
            wave = rng.sample(scripts, AGENTS)
            talks = [agents.submit(talk, server, script) for script in wave]
            signals.update(
                strike(server, rng, talks) for _ in range(min(rng.randint(1, 2), n_faults - signals.total()))
            )
            for script, done in zip(wave, talks, strict=True):
                for want, got in zip(expected[script], done.result(), strict=True):
                    n_requests += 1
                    n_wrong += got != want
                    if got != want:
                        print(f"WRONG in conversation {script}:\n  expected {want}\n  got      {got}")
            wait_until(lambda: all(instance["state"] == "ready" for instance in server.instances()))
            sizes = " ".join(footprint(pid) for pid in [server.process.pid] + [i["pid"] for i in server.instances()])
            print(f"{time.monotonic() - began:8.0f} {signals.total():6} {n_requests:8} {n_wrong:5} {sizes}", flush=True)
            time.sleep(max(0, began + 60 * minutes * signals.total() / n_faults - time.monotonic()))
    restarts, resumed = (server.metric(f"ridge:{name}_total") for name in ["instance_restarts", "request_resumptions"])
    print(f"\n{dict(signals)}: {restarts:.0f} restarts, {resumed:.0f} resumptions, {n_wrong} requests lost or altered")
    return not n_wrong
