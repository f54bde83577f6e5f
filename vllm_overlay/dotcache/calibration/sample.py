"""The tokens that a model is calibrated on when the user gives none.

Key statistics depend far more on the weights than on the text, and random tokens need no tokenizer.
"""

import random

CALIBRATION_TOKENS = 1024


def random_tokens(count: int, vocabulary: int) -> list[int]:
    """Low numbers are the likelier, as tokenizers give them to common tokens.

    Special and image tokens lie at either end of a vocabulary, and are avoided.
    """
    draw, low, high = random.Random(0), min(256, vocabulary // 8), vocabulary // 2
    return [low + int((high - low) * draw.random() ** 4) for _ in range(count)]
