"""Matching a query against labels and tags by whole words, in singular and plural."""

import re
from functools import cache

_ARTICLES = {"a", "an", "the"}
# Pairs of singular and plural suffixes
_SUFFIXES = (
    *(("", "s"), ("y", "ies"), ("f", "ves"), ("fe", "ves")),
    *((ending, f"{ending}es") for ending in ("s", "x", "z", "ch", "sh", "o")),
    *(("man", "men"), ("person", "people"), ("child", "children")),
    *(("foot", "feet"), ("tooth", "teeth"), ("goose", "geese"), ("mouse", "mice")),
)


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, without articles unless it has no other word."""
    words = re.findall(r"[^\W_]+", text.lower())
    return [word for word in words if word not in _ARTICLES] or words


@cache
def get_word_forms(text: str) -> frozenset[str]:
    """Return the words of `text`, each with its possible singular and plural forms."""
    words = split_words(text)
    inflections = (
        word.removesuffix(old) + new
        for word in words
        for pair in _SUFFIXES
        for old, new in (pair, pair[::-1])
        if word.endswith(old)
    )
    return frozenset([*words, *filter(None, inflections)])
