"""Tokenizes titles and queries in any script."""

import re
import unicodedata
from collections.abc import Callable, Container
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from ..core.hashing import term_key

# Scripts without spaces between words, and Korean with its attached particles, are split into character bigrams.
_BIGRAM_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "IDEOGRAPHIC")
# Combining marks after a Cyrillic letter are preserved, because they form distinct letters.
_IGNORED_CHARACTERS = re.compile(r"['’]|(?<![\u0400-\u04ff])[\u0300-\u036f]+")
# Latin letters that Unicode does not decompose into a plain letter and an accent.
_PLAIN_LETTERS = str.maketrans(
    {"ı": "i", "ł": "l", "ø": "o", "đ": "d", "ð": "d", "ħ": "h", "ŧ": "t", "ŋ": "n", "æ": "ae", "œ": "oe", "þ": "th"}
)
MIN_PREFIX_LENGTH, MAX_COMPLETED_LENGTH = 2, 40
TITLE_FIELD, DESCRIPTION_FIELD = "", " "  # the `field` argument of `term_key` for words
UNAVAILABLE_TITLE_FIELD = "  "  # for the titles of unavailable items, which only the dashboard searches
StemFunction = Callable[[str], str]
_SEPARATOR, _WORD_CHARACTER, _BIGRAM_CHARACTER = range(3)


class SearchText(NamedTuple):
    """The terms of a request's `query`."""

    words: tuple[int, ...]
    stop_words: tuple[int, ...] = ()
    prefix: str = ""  # the text of the last of `words`, if it may be incomplete


@lru_cache(maxsize=1 << 14)
def _classify_character(character: str) -> int:
    if unicodedata.category(character)[0] not in "LMN":
        return _SEPARATOR
    return _BIGRAM_CHARACTER if unicodedata.name(character, "").startswith(_BIGRAM_SCRIPTS) else _WORD_CHARACTER


def _normalise_text(text: str) -> str:
    """Remove differences in case and width, apostrophes, and Latin or Greek accents."""
    if text.isascii():
        return text.lower().replace("'", "")
    decomposed_text = _IGNORED_CHARACTERS.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return unicodedata.normalize("NFC", decomposed_text).casefold().translate(_PLAIN_LETTERS)


def tokenize_text(text: str, stem: StemFunction = str, include_unigrams: bool = False) -> list[str]:
    """Return the unique tokens of `text`: "Café 连衣裙" gives `["cafe", "连衣", "衣裙"]`.

    `include_unigrams` adds each character of a bigram script. Titles need it, since one character can be a query.
    """
    tokens: list[str] = []
    for character_class, characters in groupby(_normalise_text(text), _classify_character):
        run = "".join(characters)
        if character_class == _WORD_CHARACTER:
            tokens.append(stem(run))
        elif character_class == _BIGRAM_CHARACTER and len(run) == 1:
            tokens.append(run)
        elif character_class == _BIGRAM_CHARACTER:
            tokens += [run[index : index + 2] for index in range(len(run) - 1)]
            tokens += run if include_unigrams else ""
    return list(dict.fromkeys(tokens))


def compute_title_terms(title: str, stem: StemFunction = str, field: str = TITLE_FIELD) -> frozenset[int]:
    return frozenset(term_key(field, word) for word in tokenize_text(title, stem, include_unigrams=True))


def list_completions(title: str) -> list[str]:
    """Return the unstemmed words of `title` that a prefix can match."""
    return [word for word in tokenize_text(title) if MIN_PREFIX_LENGTH < len(word) <= MAX_COMPLETED_LENGTH]


def parse_search_text(
    query: str, stem: StemFunction = str, stop_words: Container[str] = (), field: str = TITLE_FIELD
) -> SearchText:
    """Tokenize `query`. `stop_words` are case-folded, and keep their accents: "thé" is not "the"."""
    words: dict[int, None] = {}
    stop_terms: list[int] = []
    prefix = ""
    for text in unicodedata.normalize("NFC", query.casefold()).split():
        tokens = tokenize_text(text)
        if text.strip('.,;:!?"()') in stop_words:
            stop_terms += [term_key(field, token) for token in tokenize_text(text, stem)]
            prefix = ""
        elif tokens:
            for term in (term_key(field, token) for token in tokenize_text(text, stem)):
                words.pop(term, None)  # so that the prefix's term is the last
                words[term] = None
            prefix = tokens[-1] if _classify_character(tokens[-1][0]) == _WORD_CHARACTER else ""
    is_incomplete = len(prefix) >= MIN_PREFIX_LENGTH and query[-1].isalnum()
    return SearchText(tuple(words), tuple(stop_terms), prefix if is_incomplete else "")
