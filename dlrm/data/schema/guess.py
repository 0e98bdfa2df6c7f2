"""What one column's name and a sample of its values say about it."""

import re
import textwrap
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.config.data import MAX_VECTOR_LENGTH
from dlrm.data.schema import column_parsers as cells
from dlrm.data.schema import number_lists, times

WEIGHTS_ADVICE = "If it holds ids with weights, set its `weights` to ':' in data.overrides"
_LIST_MARKS = ("^", ";", ",", "\x02", "::", "#", "~", "&", "+", "/", "\t", " ")
_WEAK_MARKS = (":", "_", "-")
"""These more often join the parts of one id."""
_ID_WORDS = "id|ids|uid|uuid|guid|key|code|sku|zip|zipcode|postcode|hash|idx|ip|category|cat|type"
_ENTITIES = (
    "user|item|movie|product|customer|ad|advertiser|publisher|site|app|shop|store|seller|brand|"
    "session|device|video|song|artist|author|article|book|creative|query|account|member|merchant|"
    "visitor|os|browser|channel|placement|domain|country|region|city|tab|candidate|tags?"
)
_ID_NAME = re.compile(
    rf"(.* )?({_ID_WORDS}|by)( \d+)?|id .*|({_ENTITIES})( ?id| no| number)?|(c|unnamed) \d+|index"
    r"|\w{3,}(?<![ab])(?<!val)id"  # `orderid`, but not `prepaid`, `maxbid` or `invalid`
)
_TIME_WORDS = (
    r"\w*(time|timestamp|(?<!i)(?<!man)(?<!up)date|epoch)|update$|created|updated|ts|at|dt|ds|t|"
    r"when|day|hour|(time|date)(stamp|key|utc|ms)"
)
_TIME_NAME = re.compile(
    rf"(.* )?({_TIME_WORDS})(?!.* ({_ID_WORDS}|{_ENTITIES}|by|no|number|group|token)$)( .*)?"
)
_AMOUNT_NAME = re.compile(
    r"\b(n|num|cnt|count|total|sum|amount|price|cost|bid|age|size|len|length|width|height|weight|"
    r"score|rank|duration|time|year|day|hour|minute|second|ms|view|click|follower|like|vote)s?\b"
)
# Also `1,5`, `$1,200`, `(3)` and `12%`: the column is numeric, and its first value gets a message.
_NUMBER = r"(?i)^[-+(\x{2212}]?[$€£]?((\d[\d,.'\pZ]*|\.\d+)(e[-+]?\d{1,3})? ?[-)%€]?|inf|infinity)$"
_WHOLE = r"^-?\d+(\.0+)?$"
_FRACTION = r"^-?\d*\.\d*[1-9]\d*$"
_GROUPED = r"^-?\d{1,3}([, ]\d{3})*([.,]\d+)?$"
_DOTTED = r"^\d+(\.\d+){2,}$|^\d+( \d+)+$"
_VECTOR = r"(?i)^.([-+\d.e,\s]|nan|inf|null|none|np\.float\d+\(|\))*.$"
_JOINED_NUMBERS = r"(?i)^-?\d+(\.\d+)?(e[-+]?\d+)?((\||[,;] ?| )-?\d+(\.\d+)?(e[-+]?\d+)?){2,}$"
_VECTORS_SEEN = 1000
_CLOCK = r"^\d+:\d\d:\d\d$"
_ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"


class Guess(NamedTuple):
    role: str
    note: str = ""
    """What the user should hear about it."""


class Sample:
    """Some of a column's values, as text, without the placeholders."""

    def __init__(self, name: str, values: pa.Array, settings: DataConfig) -> None:
        self.settings = settings
        self.name = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()
        self.distinct, self._counts = pc.value_counts(values).flatten()
        self.placeholders = self._placeholders()
        known = pc.match_substring_regex(self.distinct, cells.PLACEHOLDER)
        absent = pc.or_(known, cells.is_among(self.distinct, settings.missing + self.placeholders))
        self.values = values.filter(pc.invert(pc.is_in(values, self.distinct.filter(absent))))
        self.distinct, self._counts = (
            a.filter(pc.invert(absent)) for a in (self.distinct, self._counts)
        )
        # A few exceptions are bad rows to report, and no reason for another role.
        self._strays = min(max(2, len(self.values) // 1000), (len(self.values) - 1) // 4)

    def role(self) -> Guess:
        if not len(self.values):
            return Guess("ignore", "is left out: it has no values")
        if not self.settings.time_format and cells.cast_text(self.distinct, pa.float64()):
            return self._role_of_numbers()
        are_floats = self._several(r"\.\d+[|,; ]") and self._nearly_all(_JOINED_NUMBERS)
        if are_floats and (guess := _role_of_vectors(self.values)).role != "ignore":
            return guess
        if self._several(re.escape(self.settings.list_separator)):
            return Guess("lists")
        if self._nearly_all(_ISO_TIME) or self._holds_dates():
            return Guess("timestamps")
        if self._nearly_all("(?i)^(true|false)$"):  # So that 1 and 0 mean the same.
            return Guess("numeric")
        if self._is_bracketed():
            has_words = self._several(r"['\"]|[a-df-z]") and not self._nearly_all(_VECTOR)
            if has_words or not self._several(r"\d\.\d*[1-9]"):
                return Guess("lists")
            if self._several(r"\.\.\.|.\["):
                return Guess("ignore", "is left out: its vectors are nested, or cut short")
            return _role_of_vectors(self.values)
        if mark := self.list_mark():
            return Guess("lists", f"is read as lists, joined by {mark!r}")
        thousands = cells.THOUSANDS_POINTS + r"|^[^.]*$"
        grouped = self._nearly_all(thousands if self.settings.decimal == "," else _GROUPED)
        if self._several(_DOTTED) and not (grouped and not _ID_NAME.fullmatch(self.name)):
            return Guess("categorical")
        is_many = len(self.distinct) >= 100 and self._count(_NUMBER) > 0.9 * len(self.values)
        if is_many or self._nearly_all(_NUMBER):
            return self._role_of_numbers()
        # Amounts with odd cells among them would be ruined as ids, so those cells are reported.
        many = len(self._matching(_NUMBER if _AMOUNT_NAME.search(self.name) else _FRACTION))
        is_numeric = many >= max(20, len(self.distinct) / 2) and not _ID_NAME.fullmatch(self.name)
        return Guess("numeric" if is_numeric else "categorical")

    def has_weights(self) -> bool:
        """Whether these look like `a:0.5|b:2`, or like printed maps."""
        is_several = self._several(r":\s?-?\d*\.\d+[|,; ].*:")
        return is_several and self._nearly_all(r":\s?[-+\d.eE]+\}?$|^\{\}$")

    def is_whole(self) -> bool:
        return self._nearly_all(_WHOLE)

    def how_to_read(self, role: str) -> dict[str, Any]:
        """The column's overrides that these values call for."""
        found: dict[str, Any] = {}
        if role in ("lists", "sequences"):
            found["list_separator"] = self.list_mark()
        if role in ("numeric", "timestamps") and self.placeholders:
            found["missing"] = self.settings.missing + self.placeholders
        if role == "timestamps" and not self.settings.time_format:
            numbers = self._numbers()
            if not (form := times.digit_format(numbers, None) or self._hour_format(numbers)):
                small = np.count_nonzero((numbers > 0) & (numbers < times.LEAST_UNIX_TIME))
                form = times.ANY_UNIX_TIME if small > self._strays else None
            found["time_format"] = form
        return {key: value for key, value in found.items() if value}

    def list_mark(self) -> str | None:
        """What joins ids, other than `list_separator`.

        An id of a list turns up at any place in it. The words of `New York` each keep to theirs.
        """
        if self.settings.changed("list_separator") or self._several(r"\|"):
            return None
        if self._is_bracketed():  # Spark writes `[New York, Paris]`, and NumPy `[1 2]`.
            return "," if self._several(r"^.[^'\"]*[^\d,] ") and self._several(",") else None
        words = self.distinct[:5000].to_pylist()
        joined = "".join(words)
        # As single ids, they would be too rare to learn.
        are_rare = 5 * len(self.distinct) > len(self.values) and not self._nearly_all(_CLOCK)
        for mark in (mark for mark in _LIST_MARKS + _WEAK_MARKS * are_rare if mark in joined):
            lists = [list(filter(None, map(str.strip, word.split(mark)))) for word in words]
            lengths = Counter(map(len, lists))
            if len(lists) - lengths[1] < 6 or (lengths.keys() == {2} and not are_rare):
                continue
            if (mark not in _WEAK_MARKS or max(lengths) > 2) and self._are_lists(lists, mark):
                return mark
        return None

    def thousands_point(self) -> str | None:
        """A value such as `1.369`, if the column's points look like thousands marks.

        Fractions would all have a point, or else some would have fewer digits after it than three.
        """
        grouped, small = map(self._matching, (cells.THOUSANDS_POINTS, r"^-?\d{1,3}$"))
        is_doubtful = len(grouped) >= 3 and len(grouped) + len(small) == len(self.distinct)
        if not is_doubtful or _ID_NAME.fullmatch(self.name):
            return None
        millions = pc.max(pc.count_substring(grouped, ".")).as_py() > 1
        return grouped[0].as_py() if millions or set(small.to_pylist()) - {"0"} else None

    def _is_bracketed(self) -> bool:
        others = self._nearly_all(r"(?s)^(\(.*\)|\{[^:]*\}|set\(\))$") and self._several(",")
        return others or self._nearly_all(r"(?s)^\[.*\]$")

    def _are_lists(self, lists: list[list[str]], mark: str) -> bool:
        counts, places = Counter(item for items in lists for item in items), defaultdict(set)
        for items in lists:
            for place, item in enumerate(items):
                places[item].add(place)
        lengths = {len(items) for items in lists}
        if self._nearly_all(_NUMBER) and not _ID_NAME.fullmatch(self.name):
            # Such as `1,5` or `1,200,300`. Only lists of ids that are all of one size look so.
            sizes = {len(item) for item in counts}
            if max(lengths) < 3 or (self._nearly_all(_GROUPED) and len(sizes) > 1):
                return False
        if any(re.match(_FRACTION, item) for item in list(counts)[:20]):
            return False
        moving = sum(count for item, count in counts.items() if len(places[item]) > 1)
        are_codes = mark not in _WEAK_MARKS and all(
            re.fullmatch(r"\w*\d\w*", item) for item in counts
        )
        return moving > 0.8 * counts.total() or (are_codes and len(lengths) > 2)

    def _placeholders(self) -> list[str]:
        """The few words that recur among many numbers or dates."""
        for usual in _NUMBER, r"\d":
            is_word = pc.invert(pc.match_substring_regex(self.distinct, usual))
            if (pc.sum(is_word).as_py() or 0) <= min(len(self.distinct) // 11, 20):
                words = self.distinct.filter(pc.and_(is_word, pc.greater(self._counts, 1)))
                known = pc.match_substring_regex(words, cells.PLACEHOLDER)
                return sorted(words.filter(pc.invert(known)).to_pylist())
        return []

    def _holds_dates(self) -> bool:
        words = self.distinct[:: len(self.distinct) // 50 + 1].to_pylist()
        if not _TIME_NAME.fullmatch(self.name) and self._several(r"^\d\d?[-.]\d\d?[-.]\d\d$"):
            return False  # Versions, such as 1.2.10.
        forms = [self.settings.time_format, times.DAY_FIRST, times.MONTH_FIRST]
        misses = 0
        for word in words:
            misses += word.isdigit() or not any(_is_time(word, form) for form in forms)
            if misses > len(words) // 10:
                return False
        return True

    def _role_of_numbers(self) -> Guess:
        numbers, is_whole = self._numbers(), self.is_whole()
        named_as_id = _ID_NAME.fullmatch(self.name) and not self._several(_FRACTION)
        if named_as_id or self.name.rpartition(" ")[2] == "id":
            return Guess("categorical")
        if len(numbers) and _TIME_NAME.fullmatch(self.name):
            earliest, latest = np.quantile(times.unix_seconds(numbers), [0.05, 0.95])
            is_date = times.digit_format(numbers, self.settings.time_format)
            if is_date or self._hour_format(numbers) or (earliest > 3e8 and latest < 4.2e9):
                return Guess("timestamps")
        if not is_whole:
            return Guess("numeric")
        typical, repeats = np.median(np.abs(numbers)), 2 * len(self.distinct) < len(self.values)
        if len(self._matching(r"^0\d")) or typical > 1e15 or (typical > 1e8 and repeats):
            return Guess("categorical")
        if _repeat_as_ids_do(numbers) and not _AMOUNT_NAME.search(self.name):
            return Guess("categorical", "is read as ids, since its integers recur as ids do")
        return Guess("numeric")

    def _hour_format(self, numbers: np.ndarray) -> str | None:
        """Avazu's 14102100 is no date that a later file would be recognized by."""
        return (
            times.digit_format(numbers, "%y%m%d%H") if self._nearly_all(r"^\d{8}(\.0)?$") else None
        )

    def _numbers(self) -> np.ndarray:
        numbers = cells.split_numbers(self.values, [])[0]
        return numbers[np.isfinite(numbers)]

    def _matching(self, pattern: str) -> pa.Array:
        return self.distinct.filter(pc.match_substring_regex(self.distinct, pattern))

    def _count(self, pattern: str) -> int:
        matches = pc.match_substring_regex(self.distinct, pattern)
        return pc.sum(self._counts.filter(matches)).as_py() or 0

    def _several(self, pattern: str) -> bool:
        return self._count(pattern) > self._strays

    def _nearly_all(self, pattern: str) -> bool:
        return self._count(pattern) >= len(self.values) - self._strays


def role_of_nested(values: pa.Array) -> Guess:
    if number_lists.is_spark_vector(values.type):
        return _role_of_vectors(values)
    if number_lists.is_weighted_list(values):
        return Guess("lists")
    if not cells.is_list(values.type) or pa.types.is_nested(values.type.value_type):
        # JSON's objects are read as records, with a field for each key of any row.
        kind = textwrap.shorten(str(values.type), 80, placeholder=" ...")
        advice = f". {WEIGHTS_ADVICE}" * pa.types.is_struct(values.type)
        return Guess("ignore", f"is left out: {kind} holds neither numbers nor ids{advice}")
    items = values.flatten()
    if is_text := pa.types.is_string(items.type):  # As lists of mixed types are read.
        # A few words are missing values or bad rows, and no reason for another role.
        read = cells.split_numbers(cells.as_text(items), [])[0]
        items = pa.array(read) if np.isnan(read).sum() <= len(read) / 10 else items
    if not pa.types.is_floating(items.type) and not pa.types.is_decimal(items.type):
        return Guess("lists")
    numbers = cells.as_numbers(items)
    has_fractions = (numbers > np.floor(numbers)).any()
    # No list of ids is made of nothing but these.
    are_flags = np.isin(numbers, (-1, 0, 1)).all() and usual_length(values)[0] > 2
    guess = _role_of_vectors(values) if has_fractions or are_flags else Guess("lists")
    return Guess("lists") if guess.role == "ignore" and (is_text or are_flags) else guess


def usual_length(vectors: pa.Array) -> tuple[int, bool]:
    """The commonest length among the first vectors, and whether nearly all have it."""
    try:
        lengths = number_lists.vector_lengths(vectors[:_VECTORS_SEEN])
    except cells.BadCellsError:
        return 0, False
    counts = Counter(lengths[lengths > 0].tolist())
    length, count = counts.most_common(1)[0] if counts else (0, 0)
    return length, counts.total() - count <= min(max(count // 20, 1), count - 1)


def _role_of_vectors(values: pa.Array) -> Guess:
    length, is_usual = usual_length(values)
    if not is_usual:
        return Guess("ignore", "is left out: its lists of numbers have no one length")
    if length > MAX_VECTOR_LENGTH:
        return Guess("ignore", f"is left out: its vectors pass {MAX_VECTOR_LENGTH:,} values")
    return Guess("vector_columns")


def _is_time(word: str, time_format: str | None) -> bool:
    try:
        times.read_time(word, time_format)
    except ValueError:
        return False
    return True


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


def respelling(words: set[str], known: set[str], are_lists: bool) -> str | None:
    """Advice, where many of these ids would be `known` if only they were read in another way."""
    numbers = (int(word) % 2**32 for word in words if re.fullmatch(r"-?\d{1,10}", word))
    if len(known & {f"{number:08x}" for number in numbers if number > 9}) >= 10:
        return "ids are integers in one place, and hexadecimal in another: set data.hex_ids=true"
    for mark in ("|", *_LIST_MARKS) * are_lists:
        lists = [word.split(mark) for word in words if mark in word]
        if sum(known.issuperset(map(str.strip, ids)) for ids in lists) > max(5, len(words) / 2):
            return f"known ids are joined by {mark!r} here: set data.list_separator to that"
    return None
