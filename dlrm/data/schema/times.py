"""Reads dates and times in their usual spellings. A time without a zone is taken as UTC."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data.schema import column_parsers as cells

ANY_UNIX_TIME = "%s"
"""The format under which even a small number is a Unix time, and never a date."""
DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"
DAY_AND_MONTH = r"^\s*(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d\d(?:\d\d)?)\b"
LEAST_UNIX_TIME = 1e8

_LAST_SECOND = 253_402_300_799  # of the year 9999
_DIGIT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_CLOCK = re.compile(
    r"(?i)(?:T|[\s,:]+(?:at )?)(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([ap]m)?\s*(?:z|utc|gmt)?"
    r"\s*(?:([-+])(\d\d):?(\d\d)?(?: [a-z]{3,4}\b)?)?"
)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_NOT_A_TIME = (
    "is not a time. Write it as 2024-01-31 13:45:00, or describe it in data.time_format, such as "
    "%d/%m/%Y where the day comes before the month"
)


def as_seconds(column: pa.Array, settings: DataConfig) -> np.ndarray:
    """float64 seconds since 1970, with NaN for missing."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        micros = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        seconds = cells.as_numbers(micros) / 1e6
    elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        seconds = _from_numbers(cells.as_numbers(column), settings.time_format)
    else:
        seconds = _from_text(cells.as_text(column), settings)
    cells.refuse(np.abs(seconds) > _LAST_SECOND, "is outside the years 1 to 9999")
    return seconds


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """Seconds, from seconds, milliseconds, microseconds or nanoseconds as their size says."""
    return numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.abs(numbers))


def digit_format(numbers: np.ndarray, known: str | None) -> str | None:
    """The format, if most of these numbers are dates such as 20240131."""
    present = numbers[np.isfinite(numbers)]
    some = present[:: len(present) // 16 + 1].tolist()
    first = f"{some[len(some) // 2]:.0f}" if some else ""
    usual = _DIGIT_FORMATS.get(len(first)) if re.match(r"20|19\d{6}$", first) else None
    for form in filter(None, (known, usual)):
        if 2 * sum(_from_digits(number, form) is not None for number in some) > len(some):
            return form
    return None


def read_time(word: str, time_format: str | None) -> float:
    """Raises ValueError for anything else, and where the format does not say which is the day."""
    with suppress(ValueError):
        return _in_utc(datetime.strptime(word, time_format or ""))
    with suppress(ValueError):
        return _in_utc(datetime.fromisoformat(word))
    if not (clock := _CLOCK.search(word)):
        return _read_date(word, time_format)
    hour, minute, second, half, sign, zone_hours, zone_minutes = clock.groups("0")
    if int(hour) > (24 if half == "0" else 12) or int(minute) > 59:
        raise ValueError(word)
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.lower() == "pm")
    zone = int(f"{sign}1") * (60 * int(zone_hours) + int(zone_minutes))
    date = _read_date(f"{word[: clock.start()]} {word[clock.end() :]}".strip(), time_format)
    return date + 60 * (60 * hours + int(minute) - zone) + float(second)


def find_date_order(columns: Iterable[pa.Array]) -> str | None:
    """The format of dates such as 01/02/2024, which shows once some day is past the 12th."""
    for text in columns:
        if text.type not in (pa.string(), pa.large_string()):
            return None
        dates = pc.extract_regex(text, DAY_AND_MONTH).drop_null()
        if not len(dates) and pc.any(pc.match_substring_regex(text, r"\d")).as_py():
            return None
        first, second, year = (np.unique(part.cast(pa.int16())) for part in dates.flatten())
        if second.max(initial=0) > 12:
            return MONTH_FIRST
        # In 24/01/31 the year may come first. Then the last field varies more than the first.
        if first.max(initial=0) > 12 and (year.min() > 99 or len(year) <= len(first)):
            return DAY_FIRST
    return None


def _from_numbers(numbers: np.ndarray, time_format: str | None) -> np.ndarray:
    seconds = unix_seconds(numbers)
    if time_format == ANY_UNIX_TIME:
        return seconds
    # Such a number is a bad date, or a spreadsheet's count of days, rather than a time in 1970.
    bad = (numbers > 0) & (numbers < LEAST_UNIX_TIME)
    if form := digit_format(numbers, time_format):
        distinct, places = np.unique(numbers, return_inverse=True)
        seconds = np.array([_from_digits(each, form) for each in distinct.tolist()], float)[places]
        bad = np.isnan(seconds) & (numbers > 0)
    cells.refuse(bad, _NOT_A_TIME)
    return seconds


def _from_digits(number: float, time_format: str) -> float | None:
    """`strptime`, which alone would find a date in many a Unix time."""
    digits = f"{number:.0f}".zfill(len(datetime.max.strftime(time_format)))
    with suppress(ValueError):
        time = datetime.strptime(digits, time_format)
        if time.year >= 1900 and time.strftime(time_format) == digits:
            return _in_utc(time)
    return None


def _from_text(text: pa.Array, settings: DataConfig) -> np.ndarray:
    form = settings.time_format
    for kind in [] if form else [pa.timestamp("us"), pa.timestamp("us", "UTC")]:
        if (times := cells.cast_text(text, kind)) is not None:
            return as_seconds(times, settings)
    numbers, rest = cells.split_numbers(text, settings.missing)
    if form and "." in form:  # Such as 01.2024.
        numbers = np.where(numbers >= LEAST_UNIX_TIME, numbers, np.nan)
        rest = pc.if_else(np.isnan(numbers), text, "")
    seconds = _from_numbers(numbers, form)
    if rest is None:
        return seconds
    spelled = cells.read_each(rest, lambda w: read_time(w, form), _NOT_A_TIME, settings.missing)
    return np.where(np.isnan(numbers), spelled, seconds)


@functools.lru_cache(4096)
def _read_date(date: str, time_format: str | None) -> float:
    date = _WEEKDAY_OR_ORDINAL.sub("", date.lower())
    if not re.fullmatch(r".*[a-z]{3}.*|\d+([-/._])\d+\1\d+|\d{4}年\d+月\d+日", date):
        raise ValueError(date)
    forms = ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"]
    if order := re.match(r"(%[dm])[-/.](%[dm])", time_format or ""):
        forms += [f"{order[1]} {order[2]} {year}" for year in ("%Y", "%y")]
    fields = " ".join(word[:3] or digits for word, digits in re.findall(r"([a-z]+)|(\d+)", date))
    for form in forms:
        with suppress(ValueError):
            return _in_utc(datetime.strptime(fields, form))
    raise ValueError(date)


def _in_utc(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
