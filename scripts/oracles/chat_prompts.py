"""Renders generated conversations through transformers with each template in tests/data/templates.

chat_prompts.py                  writes tests/data/chat_prompts.json
chat_prompts.py TEMPLATE INDEX   prints one prompt in full

A prompt is stored as "BYTES:FNV-1a", the message of raise_exception as "!MESSAGE", and any other failure as "!".
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

DATA = Path(__file__).resolve().parents[2] / "tests" / "data"
N_CONVERSATIONS = 200

Object = dict[str, Any]

WORDS = ["read", "the file", "a.c", "007", "null", "it's", 'say "hi"', "a<b&c>d", "C:\\dir/x", "{{ x }}", "{% if %}"]
WORDS += ["é", "e\u0301", "日本語", "🙂", "\x00", "\x1b[0m", "\x7f", "\u200b", "\ufeff", "<|im_end|>"]
SPACES = [" ", " ", " ", "\n", "\n\n", "\t", "\r\n", "\xa0", "\u3000", "\u2028", "\x1f", "\x85", ""]
SCALARS = [True, False, None, 0, -7, 2**53 + 1, -(2**63), 2**64 - 1, 1.0, -0.0, 0.1, 1e16, 1e-5, 2.5e-300]
NAMES = ["path", "limit", "items", "type", "naïve", "a b"]


class Writer(random.Random):
    def chance(self, p: float) -> bool:
        return self.random() < p

    def text(self) -> str:
        return self.choice(SPACES) + "".join(self.choice(WORDS) + self.choice(SPACES) for _ in range(self.randrange(3)))

    def value(self, depth: int = 0) -> Any:
        kind = self.randrange(6 if depth < 2 else 4)
        if kind == 5:
            return self.arguments(depth + 1)
        if kind == 4:
            return [self.value(depth + 1) for _ in range(self.randrange(4))]
        return [self.text(), self.choice(SCALARS), self.choice(SCALARS), self.uniform(-1e3, 1e3)][kind]

    def arguments(self, depth: int = 0) -> Object:
        return {name: self.value(depth) for name in self.sample(NAMES, self.randrange(4))}

    def tool(self) -> Object:
        properties = {name: {"type": "string", "default": value} for name, value in self.arguments(1).items()}
        function = {"name": "read", "description": self.text(), "parameters": {"properties": properties}}
        return {"type": "function", "function": function}

    def call(self) -> Object:
        arguments = self.choice(["", '{"a": 1}']) if self.chance(0.06) else self.arguments()
        function = {"name": self.choice(["read", "brave_search"]), "arguments": arguments}
        return function if self.chance(0.1) else {"type": "function", "function": function}

    def content(self) -> Any:
        if self.chance(0.93):
            return self.text()
        parts = [{"type": "text", "text": self.text()}] * 5 + [{"type": "image"}, {"video": "v"}, {"type": "audio"}]
        return self.choice([None, 5]) if self.chance(0.15) else self.choices(parts, k=self.randrange(4))

    def reply(self) -> Object:
        message = {"role": "assistant", "content": self.content()}
        if self.chance(0.2):
            message["content"] = f"{self.choice(['<think>', ''])}\n{self.text()}\n</think>\n\n{self.text()}"
        if self.chance(0.5):
            message[self.choice(["reasoning_content"] * 4 + ["reasoning", "thinking"])] = self.text()
        if self.chance(0.1):
            message |= {self.choice(["tool_calls", "reasoning_content"]): None}
        return message

    def messages(self) -> list[Object]:
        messages = [{"role": "system", "content": self.content()}] if self.chance(0.5) else []
        for last in [False] * self.randrange(2) + [True]:
            question = f"<tool_response>{self.text()}</tool_response>" if self.chance(0.08) else self.content()
            messages.append({"role": "user", "content": question})
            while self.chance(0.4):
                calls = [self.call() for _ in range(self.choice([1, 1, 1, 2]))]
                messages.append(self.reply() | {"tool_calls": calls} | ({"content": None} if self.chance(0.1) else {}))
                messages += [{"role": "tool", "content": self.content()} for _ in calls]
            if not last or self.chance(0.2):
                messages.append(self.reply())
        if self.chance(0.08):
            self.choice(messages)["role"] = self.choice(["system", "developer", "ipython"])
        return messages

    def conversation(self) -> Object:
        switches: dict[str, list[Any]] = {
            "enable_thinking": [True, False, False, "false"],
            "preserve_thinking": [True, False],
            "reasoning_effort": ["xhigh", "medium", "low", "low", "medium", "high"],
            "add_vision_id": [True],
            "tools_in_user_message": [False],
            "builtin_tools": [["brave_search", "code_interpreter", "wolfram_alpha"]],
        }
        variables = {name: self.choice(values) for name, values in switches.items() if self.chance(0.3)}
        return {
            "messages": self.messages(),
            "tools": [self.tool() for _ in range(self.randrange(3))] if self.chance(0.5) else None,
            "variables": {"bos_token": "<s>", "date_string": "1 Jan"} | variables,
            "add_generation_prompt": self.chance(0.8),
        }


def render(tokenizer: Any, template: str, chat: Object) -> str:
    prompt: str = tokenizer.apply_chat_template(
        chat["messages"],
        tools=chat["tools"],
        chat_template=(DATA / "templates" / f"{template}.jinja").read_text(encoding="utf-8"),
        add_generation_prompt=chat["add_generation_prompt"],
        tokenize=False,
        **chat["variables"],
    )
    return prompt


def outcome(tokenizer: Any, template: str, chat: Object) -> str:
    try:
        prompt = render(tokenizer, template, chat).encode()
    except (TemplateError, TypeError) as error:
        return f"!{error}" if type(error) is TemplateError else "!"
    digest = 0x811C9DC5
    for byte in prompt:
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return f"{len(prompt)}:{digest:08x}"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(DATA / "toy-qwen3.5")
    chats = [Writer(seed).conversation() for seed in range(N_CONVERSATIONS)]
    if len(sys.argv) == 3:
        sys.stdout.write(render(tokenizer, sys.argv[1], chats[int(sys.argv[2])]))
        return
    templates = sorted(path.stem for path in (DATA / "templates").glob("*.jinja"))
    cases = [chat | {"prompts": [outcome(tokenizer, template, chat) for template in templates]} for chat in chats]
    lines = ",\n".join(json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in cases)
    text = f'{{"templates": {json.dumps(templates)}, "cases": [\n{lines}\n]}}\n'
    (DATA / "chat_prompts.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
