"""The loop watchdog, on the toy's real loops."""

import pytest
from conftest import TOY
from serving import wait_until
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(TOY / "tokenizer.json"))
CHAT = "/v1/chat/completions"
FOREVER = {"messages": [{"role": "user", "content": "Say hello forever"}], "temperature": 0, "max_tokens": 500}
FOREVER |= {"enable_thinking": False, "return_token_ids": True}


@pytest.fixture(scope="module")
def looper(start_server):
    with start_server(TOY, "--quant", "q4") as server:
        yield server


def test_a_loop_ends_its_request_and_three_in_a_row_restart_the_instance(looper):
    bystander = looper.send(CHAT, FOREVER | {"ignore_eos": True, "max_tokens": None, "temperature": 1})
    reply = looper.json(CHAT, FOREVER)
    assert (reply["choices"][0]["finish_reason"], reply["choices"][0]["stop_reason"]) == ("length", "loop")
    assert reply["usage"]["completion_tokens"] <= 400
    assert looper.metric("ridge:loops_total") == 1 and looper.log().rstrip().endswith("loop")
    assert looper.instance()["active"] == 1
    bystander.close()

    reply = looper.json("/v1/messages", FOREVER)
    assert (reply["stop_reason"], reply["ridge_stop_reason"]) == ("max_tokens", "loop")
    assert looper.instance()["restarts"] == 0
    reply = looper.json("/v1/responses", FOREVER | {"input": FOREVER["messages"], "max_output_tokens": 500})
    assert (reply["status"], reply["stop_reason"]) == ("incomplete", "loop")
    wait_until(lambda: looper.instance()["restarts"] == 1)


def test_a_reply_that_ends_at_a_stop_string_breaks_the_row(looper):
    before = looper.instance()["restarts"]
    for stop, reason in [(None, "length"), (None, "length"), ("hello", "stop"), (None, "length"), ("hello", "stop")]:
        assert looper.json(CHAT, FOREVER | {"stop": stop})["choices"][0]["finish_reason"] == reason
    assert looper.instance()["restarts"] == before


def test_a_request_may_turn_it_off(looper):
    reply = looper.json(CHAT, FOREVER | {"loop_watchdog": False, "max_tokens": 420})
    assert reply["usage"]["completion_tokens"] == 420 and "stop_reason" not in reply["choices"][0]


@pytest.mark.parametrize(
    "more",
    [{}, {"tool_choice": "none", "tools": [{"type": "function", "function": {"name": "f"}}]}],
    ids=["free", "masked"],
)
def test_a_loop_in_reasoning_closes_the_thought(looper, more):
    """The bias leaves the model one word. The closing starts one token after the 360th."""
    word = TOKENIZER.encode(" left").ids[0]
    body = FOREVER | {"enable_thinking": True, "logit_bias": {word: 100}, "max_tokens": 370} | more
    choice = looper.json(CHAT, body)["choices"][0]
    closing = TOKENIZER.encode("\n</think>\n\n").ids
    assert choice["token_ids"] == ([word] * 361 + closing + [word] * 9)[:370]
    assert choice["message"]["content"] and "stop_reason" not in choice
