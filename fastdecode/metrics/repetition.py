"""N-gram repetition metrics."""

import math

import regex

from fastdecode.metrics.arguments import Texts, to_text_list

# Scripts that are written without spaces are segmented into units of about a syllable or a morpheme.
_SYLLABIC = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_KATAKANA = r"[\p{Katakana}\u30fc]"  # with the long-vowel mark
_LEADING_VOWEL = r"[\u0e40-\u0e44\u0ec0-\u0ec4]"  # Thai and Lao vowels that are written before their consonant
_TRAILING_VOWEL = r"[\u0e30\u0e32\u0e33\u0e45\u0eb0\u0eb2\u0eb3]"  # and those written after it
_FINAL_CONSONANT = (
    rf"[\u0e01-\u0e2e\u0e81-\u0eae](?!\p{{M}}|{_TRAILING_VOWEL})"  # a consonant with no vowel closes the syllable
)
_SYLLABLE = rf"{_LEADING_VOWEL}?(?={_SYLLABIC})\X{_TRAILING_VOWEL}*(?:{_FINAL_CONSONANT})?"
_WORD = regex.compile(
    rf"""
    (?: \p{{Han}} | \p{{Hiragana}}{{1,3}} | {_KATAKANA}{{1,8}} | {_SYLLABLE} ) \p{{P}}*
    | [^\s\p{{Han}}\p{{Hiragana}}{_KATAKANA}{_SYLLABIC}]+
    """,
    regex.VERBOSE | regex.V1,
)


def words(text: str) -> list[str]:
    """Split on whitespace. In scripts without spaces, a unit is a Han character, a few kana, or a syllable."""
    return _WORD.findall(text)


def _build_ngrams(units: list[str], n: int) -> list[tuple[str, ...]]:
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"n must be an integer of at least 1, got {n!r}. The usual values are 2, 3 and 4.")
    return [tuple(units[start : start + n]) for start in range(len(units) - n + 1)]


def rep_n(texts: Texts, n: int) -> float:
    """The percentage of word n-grams that repeat an earlier one in the same text, or 0 without any n-grams."""
    total = distinct = 0
    for text in to_text_list("texts", texts):
        ngrams = _build_ngrams(words(text), n)
        total, distinct = total + len(ngrams), distinct + len(set(ngrams))
    return 100 * (1 - distinct / total) if total else 0.0


def diversity(texts: Texts) -> float:
    """100 times the product of 1 - rep-n / 100 over n = 2, 3 and 4."""
    texts = to_text_list("texts", texts)
    return 100 * math.prod(1 - rep_n(texts, n) / 100 for n in (2, 3, 4))


def repeated_spans(text: str, n: int = 4) -> list[tuple[int, int]]:
    """The (start, end) character offsets of each run of n-grams that occur earlier in `text`."""
    matches = list(_WORD.finditer(text))
    seen: set[tuple[str, ...]] = set()
    spans: list[tuple[int, int]] = []
    for index, ngram in enumerate(_build_ngrams([word.group() for word in matches], n)):
        if ngram in seen:
            start = matches[index].start()
            if spans and not text[spans[-1][1] : start].strip():
                start = spans.pop()[0]
            spans.append((start, matches[index + n - 1].end()))
        seen.add(ngram)
    return spans
