"""The tokens that a model is calibrated on when the user gives none."""

import random
from contextlib import suppress
from pathlib import Path

from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config

logger = init_logger(f"vllm.{__name__}")

CALIBRATION_TOKENS = 1024
# Short pieces of many kinds, so that any start of it is a mixture too.
_TEXT = Path(__file__).with_name("sample.txt")
# Even a tokenizer of single bytes finds more different tokens in it.
_FEWEST_DIFFERENT = 48


def sample_tokens(model_config: ModelConfig) -> list[int]:
    """The built-in text, or random tokens for a model that cannot read it."""
    vocabulary, tokens = model_config.get_vocab_size(), []
    if (tokenizer := cached_tokenizer_from_config(model_config)) is not None:
        text = _TEXT.read_text(encoding="utf-8")
        with suppress(Exception):  # What a tokenizer with no token for unknown words raises.
            tokens = [token for token in tokenizer.encode(text) if token < vocabulary]
    tokens = tokens[:CALIBRATION_TOKENS]
    if len(set(tokens)) >= _FEWEST_DIFFERENT:
        return tokens
    logger.warning_once(
        "DotCache measures its statistics on random tokens, which costs accuracy: this engine has "
        "no tokenizer that reads its built-in text. To avoid that, drop --skip-tokenizer-init, or "
        "make a file with vllm-graft dotcache calibrate --text.",
        scope="process",
    )
    return random_tokens(CALIBRATION_TOKENS, vocabulary)


def random_tokens(count: int, vocabulary: int) -> list[int]:
    """Low numbers are the likelier, as tokenizers give them to common tokens.

    Special and image tokens lie at either end of a vocabulary, and are avoided.
    """
    draw, low, high = random.Random(0), min(256, vocabulary // 8), vocabulary // 2
    return [low + int((high - low) * draw.random() ** 4) for _ in range(count)]
