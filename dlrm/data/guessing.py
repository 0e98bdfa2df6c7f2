"""What one column's name and a sample of its values say about it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data import cells

_ID_WORDS = "id|ids|uid|uuid|guid|key|code|sku|zip|zipcode|postcode|hash|idx|ip|category|cat|type"
_ENTITIES = (
    "user|item|movie|product|customer|ad|advertiser|publisher|site|app|shop|store|seller|brand|"
    "session|device|video|song|artist|author|article|book|creative|query|account|member|merchant|"
    "visitor|os|browser|channel|placement|domain|country|region|city"
)
_ID_NAME = re.compile(
    rf"(.* )?({_ID_WORDS})( \d+)?|id .*|({_ENTITIES})( ?id| no| number)?|(c|unnamed) \d+|index"
    r"|\w{3,}(?<![ab])(?<!val)id"  # `orderid`, but not `prepaid`, `maxbid` or `invalid`
)
_TIME_NAME = re.compile(
    r".*(time|date|epoch|created|updated).*|(.* )?(ts|at|dt|t|when|day|hour)( .*)?"
)
_AMOUNT_NAME = re.compile(
    r"\b(n|num|cnt|count|total|sum|amount|price|cost|bid|age|size|len|length|width|height|weight|"
    r"score|rank|duration|time|year|day|hour|minute|second|ms|view|click|follower|like|vote)s?\b"
)
# Also `1,5`, `$1,200`, `(3)` and `12%`: the column is numeric, and its first value gets a message.
_NUMBER = r"(?i)^[-+(\x{2212}]?[$€£]?((\d[\d,.'\pZ]*|\.\d+)(e[-+]?\d{1,3})? ?[-)%€]?|inf|infinity)$"
_WHOLE = r"^-?\d+(\.0+)?$"
_DOTTED = r"^\d+(\.\d+){2,}$|^\d+( \d+)+$"
_ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_OTHER_DATE = r"^\d{1,4}[-/.]\d\d?[-/.]\d{2,4}( .*)?$"
_DIGIT_FORMATS = {
    "%Y%m%d": r"^(19|20)\d{6}(\.0)?$",
    "%y%m%d%H": r"^\d{8}(\.0)?$",
    "%Y%m%d%H": r"^20\d{8}(\.0)?$",
    "%Y%m%d%H%M%S": r"^20\d{12}(\.0)?$",
}


def guess_role(name: str, values: pa.Array, settings: DataConfig) -> tuple[str, str]:
    """A role, and anything that the user should hear about it."""
    if cells.is_list(values.type):
        item = values.type.value_type
        if not pa.types.is_nested(item) and not _has_fractions(values.flatten()):
            return "lists", ""
    if pa.types.is_nested(values.type):
        return "ignore", f"is left out: {values.type} holds neither numbers nor ids"
    if not len(values):
        return "ignore", "is left out: it has no values"
    tally = _Tally(values)
    if tally.several(re.escape(settings.list_separator)) or tally.nearly_all(r"(?s)^\[.*\]$"):
        return "lists", ""
    if tally.nearly_all(_ISO_TIME):
        return "timestamps", ""
    may_be_time = names_a_time(name) or not tally.nearly_all(_WHOLE)
    if settings.time_format and may_be_time and _fits(tally.distinct, settings.time_format):
        return "timestamps", ""
    if tally.nearly_all(_OTHER_DATE):
        return "categorical", "is read as ids. If it holds dates, set data.time_format"
    grouped = settings.decimal == "," and tally.nearly_all(cells.THOUSANDS_POINTS + r"|^[^.]*$")
    if tally.several(_DOTTED) and not grouped:
        return "categorical", ""
    if not tally.nearly_all(_NUMBER):
        return "categorical", _text_among_numbers(name, tally.distinct)
    return _guess_from_numbers(name, tally)


def names_a_time(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(_words(name)))


def digit_time_format(values: pa.Array) -> str | None:
    """The format of times that are written as bare digits, such as 20240131 or 14102100."""
    if values.type != pa.string() or not len(values):
        return None
    tally = _Tally(values)
    shaped = (form for form, shape in _DIGIT_FORMATS.items() if tally.nearly_all(shape))
    return next((form for form in shaped if _fits(tally.distinct, form)), None)


def thousands_point(name: str, values: pa.Array) -> str | None:
    """A value such as `1.369`, if the column's points look like thousands marks.

    Fractions would all have a point, or else some would have fewer digits after it than three.
    """
    if _ID_NAME.fullmatch(_words(name)):
        return None
    distinct = pc.unique(values)
    grouped = distinct.filter(pc.match_substring_regex(distinct, cells.THOUSANDS_POINTS))
    small = distinct.filter(pc.match_substring_regex(distinct, r"^-?\d{1,3}$"))
    if len(grouped) < 3 or len(grouped) + len(small) < len(distinct):
        return None
    millions = pc.max(pc.count_substring(grouped, ".")).as_py() > 1
    return grouped[0].as_py() if millions or set(small.to_pylist()) - {"0"} else None


class _Tally:
    def __init__(self, values: pa.Array) -> None:
        self.values = values
        self.distinct, self._counts = pc.value_counts(values).flatten()
        # A few exceptions are bad rows to report, and no reason for another role.
        self._strays = min(max(2, len(values) // 1000), (len(values) - 1) // 4)

    def matching(self, pattern: str) -> int:
        matches = pc.match_substring_regex(self.distinct, pattern)
        return pc.sum(self._counts.filter(matches)).as_py() or 0

    def several(self, pattern: str) -> bool:
        return self.matching(pattern) > self._strays

    def nearly_all(self, pattern: str) -> bool:
        return self.matching(pattern) >= len(self.values) - self._strays


def _text_among_numbers(name: str, distinct: pa.Array) -> str:
    """A word such as `unknown` turns a column of amounts into ids, which few would expect."""
    text = distinct.filter(pc.invert(pc.match_substring_regex(distinct, _NUMBER)))
    if 10 * len(text) > len(distinct) or _ID_NAME.fullmatch(_words(name)):
        return ""
    return (
        f"is read as ids, since it holds {text[0].as_py()[:40]!r} among its numbers. If they are "
        "amounts, leave such cells empty"
    )


def _guess_from_numbers(name: str, tally: _Tally) -> tuple[str, str]:
    words, values = _words(name), tally.values
    surely_ids = words.rpartition(" ")[2] == "id"
    if surely_ids or (_ID_NAME.fullmatch(words) and tally.nearly_all(_WHOLE + r"|[eE]\+\d\d$")):
        return "categorical", ""
    numbers = cells.as_numbers(values.filter(pc.match_substring_regex(values, r"^-?\d+(\.\d+)?$")))
    if len(numbers) and names_a_time(name):
        earliest, latest = np.quantile(cells.unix_seconds(numbers), [0.05, 0.95])
        if earliest > 3e8 and latest < 4.2e9:
            return "timestamps", ""
    if not tally.nearly_all(_WHOLE):
        return "numeric", ""
    typical, repeats = np.median(np.abs(numbers)), 2 * len(tally.distinct) < len(values)
    if tally.matching(r"^0\d") or typical > 1e15 or (typical > 1e8 and repeats):
        return "categorical", ""
    if _repeat_as_ids_do(numbers) and not _AMOUNT_NAME.search(words):
        return "categorical", "is read as ids. If it holds amounts, put it in data.numeric"
    return "numeric", ""


def _repeat_as_ids_do(integers: np.ndarray) -> bool:
    """Many values recur, none of them round, and how often says nothing of their neighbours.

    Among fewer values it matters little, since most get a numeric bucket of their own.
    """
    distinct, counts = np.unique(integers, return_counts=True)
    counts = np.delete(counts, counts.argmax())  # Amounts are often mostly 0.
    if len(counts) < 150 or counts.mean() < 4 or distinct[0] < -1:
        return False
    if np.bincount((distinct % 10).astype(int)).max() > len(distinct) / 4:
        return False
    rarity = np.log(counts) - np.log(counts).mean()
    return bool(rarity[1:] @ rarity[:-1] <= 0.4 * (rarity @ rarity) or counts.min() == counts.max())


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()


def _has_fractions(items: pa.Array) -> bool:
    return pa.types.is_floating(items.type) and bool(
        pc.any(pc.not_equal(items, pc.floor(items))).as_py()
    )


def _fits(distinct: pa.Array, time_format: str) -> bool:
    try:
        for value in distinct[:200].to_pylist():
            cells.formatted_time(value, time_format)
    except ValueError:
        return False
    return True
