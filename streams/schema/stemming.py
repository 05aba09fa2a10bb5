"""Snowball stemmers and stop words."""

from functools import cache

import Stemmer

from ...models.catalogue.tokenizer import StemFunction
from ...models.core.text_cache import cache_short_texts
from ...models.errors import UserError


@cache
def get_stemmer(language: str) -> StemFunction:
    """Return the cached stemming function for `language`. With "none", words are unchanged."""
    if language == "none":
        return str
    try:
        return cache_short_texts(1 << 16)(Stemmer.Stemmer(language).stemWord)
    except KeyError:
        raise UserError(f"--language must be none, or one of {', '.join(Stemmer.algorithms())}") from None


@cache
def get_stop_words(language: str) -> frozenset[str]:
    from bm25s import stopwords

    list_name = "EN" if language in ("english", "porter") else language.upper()
    return frozenset(getattr(stopwords, f"STOPWORDS_{list_name}", ()))
