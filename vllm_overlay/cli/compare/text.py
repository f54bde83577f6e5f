"""The user's text or the built-in one, as tokens."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Self

from vllm.tokenizers import TokenizerLike, get_tokenizer

from vllm_overlay.cli import text_file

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
        return cls(name, tokens, start)
