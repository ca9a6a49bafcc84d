"""Seeded text for tokenizers: prose, code, numbers, many scripts, emoji and odd characters."""

import random
from collections.abc import Callable, Sequence

ENGLISH = """the of and to in a is that it was for on are as with his they at be this from have or
by one had not but what all were when we there can an your which their said if do will each about
how up out them then she many some so these would other into has more her two like him see time
could no make than first been its who now people my made over did down only way find use may water
long little very after words called just where most know pipeline gradient checkpoint parallel
unbelievable internationalization tokenizers Shakespeare don't I'll we've they're it's I'm he'd
DON'T WE'LL It'S o'clock naïve café Straße façade""".split()  # noqa: SIM905
# Inclusive ranges of code points. Those of the Indic scripts and Thai have combining marks.
SCRIPTS = {
    "Latin": (0xC0, 0x17F),
    "Vietnamese": (0x1EA0, 0x1EF9),
    "Greek": (0x386, 0x3CE),
    "Cyrillic": (0x410, 0x44F),
    "Hebrew": (0x5B0, 0x5EA),
    "Arabic": (0x621, 0x669),
    "Devanagari": (0x901, 0x96F),
    "Tamil": (0xB82, 0xBCD),
    "Thai": (0xE01, 0xE4E),
    "Jamo": (0x1100, 0x11C2),
    "Kana": (0x3041, 0x30FF),
    "Han": (0x4E00, 0x5200),
    "Hangul": (0xAC00, 0xB000),
}
EMOJI = [
    "\U0001f600",
    "\U0001f44d\U0001f3fd",
    "\u2764\ufe0f",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467",
    "\U0001f1eb\U0001f1f7",
    "1\ufe0f\u20e3",
    "\U0001fae0",
]
SPACES = " \t\n\r\x0b\x0c\x1c\x85\xa0\u180e\u2003\u200b\u2028\u3000\ufeff"
ODD = "\0\x7f\xad\u0130\u017f\u212a\u03a3\ufffd\u0301\u0323\u0338\u0345\u0958\ufb01\xbd\u2167\ue000"
PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~\u2014\u2019\u3001\u3002\uff0c"


def _prose(rng: random.Random) -> str:
    sentence = " ".join(rng.choices(ENGLISH, k=rng.randint(3, 18)))
    return sentence[0].upper() + sentence[1:] + rng.choice([". ", ".\n\n", "?\r\n", ", ", '!" '])


def _code(rng: random.Random) -> str:
    a, b, c = rng.choices(ENGLISH[:100], k=3)
    line = rng.choice(
        [
            f"def {a}_{b}(self, {c}: int = {rng.randrange(5000)}) -> None:",
            f"for (int i = 0; i <= {a}.size(); ++i) {{ {b}[i] *= {rng.random():.5f}f; }}",
            f'<a href="/{a}?{b}={rng.getrandbits(40):x}">{c}</a>',
            f"{a}{b.title()} = {{'{c}': [{rng.getrandbits(rng.randint(1, 70))}, -1e-8]}}  ",
            "// " + rng.choice("=-*#") * rng.randint(1, 120),
        ]
    )
    return rng.choice(["", "\t", "  ", "    "]) * rng.randint(0, 4) + line + "\n"


def _script(rng: random.Random) -> str:
    first, last = rng.choice(list(SCRIPTS.values()))
    words = (
        "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 7)))
        for _ in range(rng.randint(1, 5))
    )
    return rng.choice([" ", " ", ""]).join(words) + rng.choice([" ", "\u3002", ", ", "\n"])


def _emoji(rng: random.Random) -> str:
    return "".join(rng.choices([*EMOJI, " "], k=rng.randint(1, 4)))


def _jumble(rng: random.Random) -> str:
    pools: list[Sequence[str]] = [SPACES, ODD, PUNCTUATION, "'sStTdre", "0123456789", " \n"]
    return "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 12)))


def _long_word(rng: random.Random) -> str:
    if rng.random() < 0.5:
        return "".join(rng.choices(ENGLISH[:100], k=rng.randint(10, 60)))
    return "".join(rng.choices(rng.choice(["a", "ab", "ACGT", " ", "\n "]), k=rng.randint(40, 200)))


def mixed_text(seed: int, size: int, tokens: Sequence[str] = ()) -> str:
    """At least `size` bytes of UTF-8. `tokens` are strewn in, whole and cut short."""
    rng = random.Random(seed)

    def token(rng: random.Random) -> str:
        text = rng.choice(tokens or [""])
        around = ["", "", " ", "  ", "\n", "x", "_", "."]
        middle = rng.choice([text, text, text.upper(), text[:-1]])
        return rng.choice(around) + middle + rng.choice(around)

    makers: dict[Callable[[random.Random], str], int] = {
        _prose: 30,
        _code: 15,
        _script: 20,
        _emoji: 5,
        _jumble: 15,
        token: 10,
        _long_word: 1,
    }
    parts: list[str] = []
    while size > 0:
        parts.append(rng.choices(list(makers), list(makers.values()))[0](rng))
        size -= len(parts[-1].encode())
    return "".join(parts)
