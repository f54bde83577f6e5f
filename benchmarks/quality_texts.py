"""What dotcache_quality.py reads. No window was used to choose how DotCache rounds."""

import argparse
import gettext
import inspect
import textwrap
import unicodedata
from dataclasses import dataclass
from pydoc_data.topics import topics

from transformers import PreTrainedTokenizerBase

LONGEST = 8192
# Model-written. The user speaks first.
_CHAT = (
    "We're moving to a flat with a north-facing balcony. Can anything edible grow there?",
    "Yes. Leafy crops cope well with shade: try lettuce, spinach, chard and rocket. Among herbs, "
    "mint, parsley and chives are the safest. Tomatoes and peppers need six hours of direct sun, "
    "so I would leave those out.",
    "Shame, I love tomatoes. How big should the pots be? I have about two square metres.",
    "That is enough for three troughs and a few pots:\n\n- Lettuce and rocket need 15 cm of soil."
    "\n- Chard and parsley have longer roots, so give them 25 cm.\n- Keep mint in a pot of its "
    "own, or it will crowd out everything else.\n\nWet soil is heavy, so ask what load the balcony "
    "can take.",
    "ok. different topic: my landlord wants 3 months as a deposit and the rent is 1,150. how much "
    "is that, and can you write a polite email asking to pay it in two parts?",
    "Three months at 1,150 come to 3,450, so each half would be 1,725. Here is a draft:\n\nDear Mr "
    "Okafor,\n\nThank you for sending the lease. We are looking forward to moving in on 1 May. "
    "Would you accept the deposit in two payments of 1,725, the first on signing and the second a "
    "month later? Our current deposit will not be returned until the end of May.\n\nKind regards,"
    "\nSam",
    "Make it shorter and less formal, we've already met him twice.",
    "Hi Mr Okafor,\n\nThanks for the lease! Could we split the deposit into two payments of 1,725, "
    "one now and one in June? We're still waiting to get our old one back.\n\nBest,\nSam",
    "Perfect. My daughter is seven and keeps asking why the moon changes shape. How do I explain "
    "it without getting it wrong?",
    "The moon does not really change shape. The sun always lights half of it, and as the moon "
    "travels around us we see more or less of that bright half.\n\nYou can show her with a lamp "
    "and an orange in a dark room. Her head is the Earth. She holds the orange at arm's length and "
    "turns slowly on the spot, and the lit part grows from a thin crescent to a full circle and "
    "shrinks again. A common mistake is to say that the Earth's shadow causes the phases. That "
    "only happens in an eclipse.",
    "She'll love that. Last thing, I promise. Sum up what I have to do this week.",
    "1. Email Mr Okafor about paying the deposit in two parts of 1,725.\n2. Ask how much weight "
    "the balcony can take.\n3. Buy three troughs, a separate pot for the mint, and seeds.\n4. Find "
    "a lamp and an orange, and show your daughter the phases of the moon.\n\nGood luck with the "
    "move!",
)


@dataclass(frozen=True)
class Window:
    kind: str
    tokens: list[int]
    start: int = 0  # RoPE is relative, so a late start changes only how the keys are turned.
    sliding: bool = False  # Whether the model reads it with sliding windows.


def windows(tokenizer: PreTrainedTokenizerBase) -> list[Window]:
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(_CHAT)]
    chat = str(tokenizer.apply_chat_template(turns, tokenize=False))
    texts = {
        "prose": (topics["types"], 2048, 0),
        "code": (inspect.getsource(argparse), 2048, LONGEST - 2048),
        "chat": (chat, 1024, 0),
        "table": (_table(), 1024, 3072),
        "German": (_german(), 1024, LONGEST - 1024),
    }
    return [
        Window(kind, _first(tokenizer, text, count), start)
        for kind, (text, count, start) in texts.items()
    ]


def whole_context(tokenizer: PreTrainedTokenizerBase) -> Window:
    return Window("whole context", _first(tokenizer, topics["specialnames"], LONGEST))


def for_calibration(tokenizer: PreTrainedTokenizerBase, count: int) -> list[int]:
    text = topics["execmodel"][:2500] + inspect.getsource(textwrap)[5000:]
    return _first(tokenizer, text, count)


def _first(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> list[int]:
    return list(tokenizer(text, truncation=True, max_length=count).input_ids)


def _table() -> str:
    numerals = [c for c in map(chr, range(0x2150, 0x3300)) if unicodedata.numeric(c, 0)]
    rows = (f"{ord(c)},{unicodedata.name(c)},{unicodedata.numeric(c):.4g}" for c in numerals[::3])
    return "\n".join(["code point,name,value", *rows])


def _german() -> str:
    try:
        messages = vars(gettext.translation("dpkg", "/usr/share/locale", ["de"]))["_catalog"]
    except FileNotFoundError:
        raise SystemExit(
            "The German text is missing. Copy /usr/share/locale/de/LC_MESSAGES/dpkg.mo from "
            "Debian's package dpkg."
        ) from None
    plain = (text for key, text in messages.items() if key and not {"%", "\n"} & set(text))
    return "\n".join(text for text in plain if len(text) > 60)
