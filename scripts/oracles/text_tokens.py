"""Makes tests/data/tokenizers: small tokenizers set up as real ones are, the ids that the `tokenizers` library gives
for generated text, and Python's reading of broken UTF-8."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

DATA = Path(__file__).resolve().parents[2] / "tests/data"
OUT = DATA / "tokenizers"

QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# Text is drawn from one kind at a time. All of it is in Unicode 9, whose tables the library normalizes by.
KINDS: list[list[str]] = [
    ["the", " the", " quick", "value", " self", "return", "Token", "aaa", "x", "_", " unmerged"],
    ["'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'Ll", "'d", "'\u017f", "\u2019s", "'", "it"],
    [" ", "  ", "    ", "\t", "\n", "\r\n", "\n\n", " \n"],
    list("\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff "),
    [*"0179\u0663\u096b\uff15\xb2\xbd\u2167", "2024", "3.14"],
    [*'.,;!?"\\/(){}<>=-', "->", "```"],
    list("\0\x01\x04\x06\x13\x1b\x7f\xad\ufffd\U000f0000\U0010ffff"),
    ["é", "ß", "İ", "привет", "λόγος", "שלום", "مَرْحَبًا", "नमस्ते", "สวัสดี", "你好", "的", "カタカナ", "한국어"],
    list("aeoA\u0301\u0323\u0308\u0327\u0338\u0344\u0345\u05b0\u093c\u3099\u304b\u09c7\u09be"),
    list("\u212b\u212a\u2126\u0958\u0f73\u1e9b\u1f82\uf900\ufb01\u037e\U0001d160\U0002f800"),
    list("\u1100\u1161\u11a7\u11a8\uac00\uac01"),
    ["😀", "👍🏽", "👨\u200d👩\u200d👧", "🇯🇵", "❤\ufe0f"],
    ["<|im_start|>", "<|im_end|>", "<|im_", "<think>", "</think>", "<think", "<a>", "<a><b>", "<b>", "<|bos|>"],
    ["<\u00c5>", "<A\u030a>", "<\u212b>", "<K>", "<\u212a>"],
]

# (start, unit, count, end): each is one word or one match of the pattern, or else very many.
RUNS = [
    ("", " ", 1 << 20, "x"),
    ("", "a", 1 << 16, ""),
    ("", " \n", 1 << 15, " "),
    ("", "7", 1 << 16, ""),
    ("a", "\u0301\u0323", 1 << 15, ""),
    ("", "<|im_", 1 << 14, "end|>"),
]


def generate(rng: random.Random) -> str:
    kinds = rng.choices(KINDS, k=rng.randint(1, 10))
    return "".join(part for kind in kinds for part in rng.choices(kind, k=rng.randint(1, 4)))


def train(steps: list[Any], corpus: list[str], alphabet: list[str], specials: list[str]) -> dict[str, Any]:
    """Trained on unsplit text, so that merges cross the bounds of words and a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=specials, max_token_length=12, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return dict(json.loads(tokenizer.to_str()))


def split_by(pattern: str) -> list[Any]:
    return [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]


def qwen2(corpus: list[str]) -> str:
    """NFC, and added tokens that overlap or are matched after it."""
    config = train(split_by(QWEN2_PATTERN), corpus, pre.ByteLevel.alphabet(), [])
    config["model"].update(continuing_subword_prefix="", end_of_word_suffix="")
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<a>", "<a><b>", "<b>", "<K>"]])
    tokenizer.add_tokens([AddedToken("<A\u030a>", normalized=True)])
    return str(tokenizer.to_str())


def llama3(corpus: list[str]) -> str:
    """A BOS, and a word that no merges lead to."""
    config = train(split_by(LLAMA3_PATTERN), corpus, pre.ByteLevel.alphabet(), [])
    vocab = config["model"]["vocab"]
    vocab["Ġquickquick"] = len(vocab)
    config["model"]["merges"] = [pair for pair in config["model"]["merges"] if "".join(pair) != "Ġthe"]
    config["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.add_special_tokens(["<|bos|>"])
    bos = ("<|bos|>", tokenizer.token_to_id("<|bos|>"))
    template = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[bos])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return str(tokenizer.to_str())


def smollm2(corpus: list[str]) -> str:
    """Special tokens inside the vocabulary, bytes missing from it, and merges as strings; written with \\u escapes."""
    steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    corpus = [text.translate(dict.fromkeys([0x04, 0x06, 0x13, 0x10FFFF])) for text in corpus]
    config = train(steps, corpus, [], ["<|im_start|>", "<|im_end|>"])
    config["model"]["merges"] = [" ".join(pair) for pair in config["model"]["merges"]]
    return json.dumps(config, separators=(",", ":"))


def checksum(ids: list[int]) -> int:
    total = 0
    for token in ids:
        total = (total * 31 + token + 1) % (1 << 31)
    return total


def broken_utf8(rng: random.Random) -> dict[str, Any]:
    edges = bytes.fromhex("00 20 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    parts = [bytes([byte]) for byte in edges] + [c.encode()[:n] for c in "é的😀" for n in (2, 3, 4)] + [b" the"]
    data = b"".join(rng.choices(parts, k=rng.randint(1, 12)))
    return {"bytes": data.hex(), "text": data.decode(errors="replace")}


def write_lines(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (OUT / name).write_text(f'{{"cases":[\n{lines}\n]}}\n')


def main() -> None:
    rng = random.Random(1)
    OUT.mkdir(exist_ok=True)
    corpus = [generate(rng) for _ in range(5000)]
    tokenizers = {"qwen3.5": Tokenizer.from_file(str(DATA / "toy-qwen3.5/tokenizer.json"))}
    for make in (qwen2, llama3, smollm2):
        text = make(corpus)
        (OUT / f"{make.__name__}.json").write_text(text + "\n", encoding="utf-8")
        tokenizers[make.__name__] = Tokenizer.from_str(text)

    texts = ["", " quickquick the", "\uac00\u11a7", *(generate(rng) for _ in range(200))]
    write_lines("ids.json", [{"text": s} | {name: t.encode(s).ids for name, t in tokenizers.items()} for s in texts])
    runs = []
    for start, unit, count, end in RUNS:
        sums = {name: checksum(t.encode(start + unit * count + end).ids) for name, t in tokenizers.items()}
        runs.append({"start": start, "unit": unit, "count": count, "end": end} | sums)
    write_lines("runs.json", runs)
    write_lines("broken_utf8.json", [broken_utf8(rng) for _ in range(200)])


if __name__ == "__main__":
    main()
