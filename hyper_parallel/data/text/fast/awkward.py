"""Texts on which two implementations of one tokenizer are likeliest to part."""

from typing import Any

from hyper_parallel.data.hashing import spread

_SPACES = " \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff"
_DIGITS = "7\u0663\u0969\uff13\xb2\xbd\u2167\u3007\U0001d7d9"
_LETTERS = "\xe9\xdf\u0130\u0131\u01c5\u02b0\u212a\u042f\u0627\u0e01\u3005\u30fc\u4e2d\u9fa6\ud55c\ufb01"
_MARKS = "\u0301\u0345\u093e\u20dd\ufe0f\u200d\U0001f642\ufffd\ue000"
# From Unicode 14 on, and beyond: the libraries have their own tables, which must end at the same version.
_RECENT = "\U00010570\U00011f04\U0002ebf0\U000105c0\U00010d40\U00010940\U00011de0\U000323b0\U00018e00\U0003d000"
# With ASCII, they hold every byte that UTF-8 can: a vocabulary may lack some.
_EVERY_BYTE = [*range(0xC0), *range(0xC0, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000), 0x10000]
_EVERY_BYTE += range(0x40000, 0x110000, 0x40000)
_MOST_ADDED, _TOKENS = 32, 512

_FIXED = [
    "",
    "It's, they'RE, we'Ve; I'M he'll 'd ''s ' s don\u2019t CamelCaseHTTPServer snake_case a/b/\n/c .method(x)",
    "1 12 123 1234 12345678901 3.14 1,000,000 a1b22c333 -1e-9 0x1F",
    "e\u0301 e\u0323\u0301 e\u0301\u0323 \u212b \u1100\u1161\u11a8 \u0958 \u06e0\u07fd \u0301\u0301",
    "天气很好。今日はいい天気ですね、カタカナ。 Привет, мир! مرحبا ١٢٣ नमस्ते १२३ 👩\u200d👩\u200d👧",
    *(f"{run}a{run}1{run}!{run}" for each in (" ", "\n", "\r\n", " \n", "\t") for run in (each, each * 2, each * 67)),
    *(each * 131 for each in "a=9中"),
    *(f"a{x}A{x}{x}1{x}'s {x}'s!{x} \n{x}\n '{x}e  {x}" for x in _SPACES + _DIGITS + _LETTERS + _MARKS + _RECENT),
    *(f"a{chr(code) * 2} {chr(code)}" for code in _EVERY_BYTE),
]


def awkward_texts(backend: Any) -> list[str]:
    """The same for every `tokenizers.Tokenizer`, and then some of its own added tokens and vocabulary."""
    from tokenizers.decoders import ByteLevel

    added = sorted(backend.get_added_tokens_decoder().items())
    # Every setting of the flags, and an even spread of the tokens.
    kinds = {(t.lstrip, t.rstrip, t.single_word, t.normalized, t.special): t.content for _, t in added}
    tokens = list(dict.fromkeys([*kinds.values(), *(added[at][1].content for at in spread(len(added), _MOST_ADDED))]))
    framed = [f"{x}a{x} b {x}  \n{x}{x}\u0301 {x[:-1]} {x[1:]}{x[:-1]}{x}\n {x}" for x in tokens]
    numbers = spread(backend.get_vocab_size(with_added_tokens=False), _TOKENS).tolist()
    words = [ByteLevel().decode([token]) for token in map(backend.id_to_token, numbers) if token]
    lines = [joint.join(words[at : at + 32]) for at in range(0, len(words), 32) for joint in ("", "\n")]
    return [*_FIXED, *framed, "".join(tokens), *lines]
