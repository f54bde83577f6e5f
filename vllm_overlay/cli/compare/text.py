"""The user's text or the built-in one, as tokens."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Self

from vllm.tokenizers import TokenizerLike, get_tokenizer

from vllm_overlay.cli import text_file
from vllm_overlay.cli.compare.recall import RecallText

_BUILT_IN = Path(__file__).with_name("sample.txt")
_MAX_CHARACTERS = 2**22  # A million tokens or so.
_MIN_TOKENS = 256
_MIN_DISTINCT_TOKENS = 16  # With fewer, prompts would find each other in the prefix cache.


def read_text(path: Path | None) -> str:
    """The file's text, or the built-in one: our sample, and then Python's language reference.

    That comes with Python, and has some 90,000 tokens. Its topics overlap, so repeats are dropped.
    """
    text = text_file.read_text(path or _BUILT_IN, _MAX_CHARACTERS)
    if path:
        return text
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join([text, *dict.fromkeys(paragraphs)])


def load_tokenizer(model: str, server: argparse.Namespace) -> TokenizerLike:
    name = server.tokenizer or model
    try:
        return get_tokenizer(
            name,
            tokenizer_mode=server.tokenizer_mode,
            trust_remote_code=server.trust_remote_code,
            revision=server.tokenizer_revision or server.revision,
        )
    except Exception as error:  # Each hub and each kind of tokenizer has errors of its own.
        raise ValueError(
            f"the tokenizer of {name} does not load. Check the name, or give --tokenizer. {error}"
        ) from None


@dataclass(frozen=True)
class Text:
    name: str
    tokens: list[int]
    start: list[int]  # What the model expects before any text.
    encode: Callable[[str], list[int]] | None = None  # Only the built-in text has a part to recall.

    @classmethod
    def of(cls, path: Path | None, content: str, tokenizer: TokenizerLike) -> Self:
        name = str(path or "the built-in text")
        if len(tokens := tokenizer.encode(content, add_special_tokens=False)) < _MIN_TOKENS:
            raise ValueError(
                f"{name} has {len(tokens)} tokens. Give --text a file of {_MIN_TOKENS} or more."
            )
        if len(set(tokens)) < _MIN_DISTINCT_TOKENS:
            raise ValueError(
                f"{name} has only {len(set(tokens))} different tokens. Give --text a varied one "
                "that the model's tokenizer knows."
            )
        start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        encode = None if path else partial(tokenizer.encode, add_special_tokens=False)
        return cls(name, tokens, start, encode)

    def recall(self, context: int) -> RecallText | None:
        if self.encode is None:
            return None
        return RecallText.within(self.encode, self.start, self.tokens, context)
