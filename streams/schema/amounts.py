"""Parses formatted numbers and amounts of money, such as $1,200.50, 1 200,50, ₹1,29,999 or CHF 1'299.–."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any
from unicodedata import category, normalize

from ...models.catalogue.values import as_number

MAX_AMOUNT_LENGTH = 32
# Outside a money field, an amount has a dollar sign, a character beyond ASCII, two decimals or "kr".
MAY_BE_AMOUNT_PATTERN = re.compile(r"[^\0-#%-~]|\d[.,]\d\d|kr")
_MONEY_FIELD_PATTERN = re.compile(r"price|cost|amount|value|msrp|rrp|fee(?![a-z])|revenue|total")
_AMOUNT_PATTERN = re.compile(r"(-?)\s*([^\d-]*?)\s*(-?)(\d(?:[\d.,'’ ]*\d)?)(?:[.,:][-–—]+)?\s*(\D*?)", re.ASCII)
_GROUP_SPACING_PATTERN = re.compile(r"[ '’](?=\d{3}(?!\d))")
_CENTS_PATTERN = re.compile(r"[.,]\d\d$")
_DECIMAL_POINT_PATTERN = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d+)?", re.ASCII)  # India groups by two
_DECIMAL_COMMA_PATTERN = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?", re.ASCII)
_NEGATIVE_PATTERN = re.compile(r"^(?:\N{MINUS SIGN}(.+)|\((.+)\)|(.*\d)-)$")
_ALWAYS_CURRENCY_SYMBOLS = ("元", "円", "원", "zł", "Kč", "kr", "kr.")  # besides those with a Unicode currency sign
_CODES_BY_SYMBOL = {"KD": "KWD", "BD": "BHD", "JD": "JOD", "DT": "TND"}  # currencies with three decimals
_SYMBOL_LOCALES = ("ar_AE", "ar_SA", "en_ZA", "es_PE", "th_TH")  # whose symbols price-parser lacks


def normalise_numbers(texts: Iterable[str], prefer_comma: bool) -> list[str] | None:
    """Return `texts` as plain decimal numbers, or None unless all of them use the same decimal separator.

    `prefer_comma` chooses the comma as the decimal separator when the format is ambiguous, as in 1,200.
    """
    stripped_texts = []
    is_point_format = is_comma_format = True
    for text in texts:
        stripped_texts.append(_GROUP_SPACING_PATTERN.sub("", normalize("NFKC", text).strip()))
        is_point_format = is_point_format and bool(_DECIMAL_POINT_PATTERN.fullmatch(stripped_texts[-1]))
        is_comma_format = is_comma_format and bool(_DECIMAL_COMMA_PATTERN.fullmatch(stripped_texts[-1]))
        if not (is_point_format or is_comma_format):
            return None
    if is_comma_format and (prefer_comma or not is_point_format):
        return [text.replace(".", "").replace(",", ".") for text in stripped_texts]
    return [text.replace(",", "") for text in stripped_texts]


def parse_amount(value: Any, field_name: str) -> float | None:
    """Return `value` as a number, or None. Text may have a currency, and an accountant's notation for negatives."""
    if not isinstance(value, str):
        return as_number(value)
    return as_number(strip_currency(_NEGATIVE_PATTERN.sub(r"-\1\2\3", value), field_name))


@lru_cache(1024)
def is_money_field(field_name: str) -> bool:
    return bool(_MONEY_FIELD_PATTERN.search(field_name))


def strip_currency(text: str, field_name: str) -> str:
    """Return `text` as a plain number if it is an amount of money, and otherwise unchanged."""
    return text if len(text) > MAX_AMOUNT_LENGTH else _strip_currency(text, is_money_field(field_name))


@lru_cache(1 << 16)
def _strip_currency(text: str, is_money: bool) -> str:
    if not (match := _AMOUNT_PATTERN.fullmatch(normalize("NFKC", text).strip())):
        return text
    outer_sign, prefix, inner_sign, number, suffix = match.groups()
    symbols = [symbol for symbol in (prefix, suffix) if symbol]
    # "EUR 42" can be a shoe size and "12 Ft" a length, so letters need a money field, or a code with two decimals.
    is_amount = is_money or any(
        symbol in _ALWAYS_CURRENCY_SYMBOLS
        or "Sc" in map(category, symbol)
        or (_CENTS_PATTERN.search(number) and symbol in _load_currency_digits())
        for symbol in symbols
    )
    if not (is_amount and all(map(_is_currency, symbols))):
        return text
    # Three digits after the only separator are thousands, unless the currency has three decimals or is absent.
    has_three_decimals = any(_load_currency_digits().get(_CODES_BY_SYMBOL.get(code, code)) == 3 for code in symbols)
    prefer_comma = "." in number and bool(symbols) and not has_three_decimals
    numbers = normalise_numbers([(outer_sign or inner_sign) + number], prefer_comma)
    return numbers[0] if numbers else text


@cache
def _load_currency_digits() -> dict[str, int]:
    """Return the number of decimals of each ISO 4217 code, from Unicode CLDR."""
    from babel import numbers

    return {code: numbers.get_currency_precision(code) for code in numbers.list_currencies()}


@cache
def _load_local_symbols() -> set[str]:
    from babel import Locale

    symbols = (symbol for name in _SYMBOL_LOCALES for symbol in Locale.parse(name).currency_symbols.values())
    return {symbol.rstrip(".\N{RIGHT-TO-LEFT MARK}") for symbol in symbols}


@lru_cache(1024)
def _is_currency(symbol: str) -> bool:
    from price_parser import Price

    name = symbol.rstrip(".\N{RIGHT-TO-LEFT MARK}")
    return (
        symbol in _ALWAYS_CURRENCY_SYMBOLS
        or bool(re.fullmatch(r"[A-Z]{0,3} ?\$", name))
        or name.upper() in _load_currency_digits()
        or (Price.fromstring(f"{symbol} 1").currency or "").rstrip(".") == name != ""
        or name in _load_local_symbols()
    )
