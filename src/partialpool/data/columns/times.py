"""Dates and durations in days, by arithmetic that every data frame library has."""

from dataclasses import dataclass
from datetime import date, timedelta

import narwhals as nw

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*[.]?"
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TWO = "[0-9]{1,2}"
_YEAR = "(?:[0-9]{4}|[0-9]{2})"
_GAP = "(?:[-/.] ?|,? )"
_DAY = f"{_TWO}(?:st|nd|rd|th)?"
_ANY_MONTH = f"(?:{_TWO}|{_MONTH})"
_CLOCK = "[0-9]{1,2}:[0-5][0-9](?::[0-6][0-9](?:[.][0-9]+)?)?"
_ZONE = "(?:z|utc|gmt|(?:utc|gmt)?[-+][0-9]{2}(?::?[0-9]{2})?)"
_TIME = f"(?:(?:t|,? +){_CLOCK}(?: ?[ap]m)?(?: ?{_ZONE})?)?"
_ORDERS = {
    "ymd": f"(?:[0-9]{{4}}{_GAP}{_ANY_MONTH}|[0-9]{{2}}{_GAP}{_TWO}){_GAP}{_TWO}[.]?",
    "dmy": f"{_DAY}{_GAP}{_ANY_MONTH}{_GAP}{_YEAR}",
    "mdy": f"{_ANY_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}",
}
# As in 20240120T080000, which is ISO 8601's basic format.
COMPACT = (
    f"(?i)^[12][0-9]{{7}}[-t_ ](?:[01][0-9]|2[0-4])[0-5][0-9](?:[0-6][0-9](?:[.][0-9]+)?)?{_ZONE}?$"
)
DATE_LIKE = f"(?i)^{_WEEKDAY}(?:{'|'.join(_ORDERS.values())})(?:[t, ].*)?$|{COMPACT}"
_DAYS = "-?[0-9]+ ?(?:d|days?)"
_SPAN = "[0-9]+:[0-5][0-9]:[0-5][0-9](?:[.][0-9]+)?"
DURATION = f"^(?:{_DAYS}(?:,? [+]?{_SPAN})?|{_SPAN})$"
_ORDINAL_OF_1970 = 719_163


def _number(text: nw.Expr, place: int) -> nw.Expr:
    """The first, second, ... run of digits; null if there is none. Not every library can extract a group."""
    rest = text.str.replace_all(f"^[^0-9]*(?:[0-9]+[^0-9]+){{{place}}}", "")
    digits = rest.str.replace_all("[^0-9].*$", "")
    present = text.str.contains(f"^[^0-9]*(?:[0-9]+[^0-9]+){{{place}}}[0-9]")
    return nw.when(present).then(digits).cast(nw.Float64)


def _clock_days(clock: nw.Expr) -> nw.Expr:
    """Of h:mm:ss.f, or its start; 0 for no text."""
    seconds = clock.str.replace_all("^[0-9]+:[0-9]+:", "")
    seconds = nw.when(clock.str.contains(":.*:")).then(seconds).cast(nw.Float64).fill_null(0)
    hours, minutes = (_number(clock, place).fill_null(0) for place in (0, 1))
    return (hours + (minutes + seconds / 60) / 60) / 24


def _days_before(year: nw.Expr) -> nw.Expr:
    """From 1970 to the last day of the year before."""
    past = year - 1
    leaps = (past / 4).floor() - (past / 100).floor() + (past / 400).floor()
    return past * 365 + leaps - _ORDINAL_OF_1970


def _first_of(year: nw.Expr, month: nw.Expr) -> nw.Expr:
    """Days since 1970. Counted from March, the months' lengths follow a line; month 13 is January."""
    early = (month <= 2).cast(nw.Float64)  # these months close the year that began in March
    days_since_march = ((153 * (month - 3 + 12 * early) + 2) / 5).floor()
    # The first of March is 305 days before the last day of its year.
    return _days_before(year + 1 - early) + days_since_march - 305


def moment_days(moment: nw.Expr) -> nw.Expr:
    """Since 1970, from the calendar: no difference of timestamps works in every library."""
    dt = moment.dt
    parts = dt.year(), dt.ordinal_day(), dt.hour(), dt.minute(), dt.second(), dt.microsecond()
    year, day, hour, minute, second, micro = (part.cast(nw.Float64) for part in parts)
    return _days_before(year) + day + (hour + (minute + (second + micro / 1e6) / 60) / 60) / 24


@dataclass(frozen=True)
class Dates:
    """Text with the year, month and day in one order. A time with a zone becomes UTC."""

    order: str
    named_months: bool = True

    def _date(self, text: nw.Expr) -> tuple[nw.Expr, nw.Expr, nw.Expr]:
        text = text.str.to_lowercase()
        for number, name in enumerate(_MONTHS if self.named_months else (), 1):
            text = text.str.replace_all(f"{name}[a-z]*", str(number))
        year, month, day = (_number(text, self.order.index(part)) for part in "ymd")
        # A year of two digits lies between 1969 and 2068.
        century = (year < 100).cast(nw.Float64) * 1900 + (year < 69).cast(nw.Float64) * 100
        return year + century, month, day

    def matches(self, text: nw.Expr) -> nw.Expr:
        return text.str.contains(f"(?i)^{_WEEKDAY}{_ORDERS[self.order]}{_TIME}$")

    def reads(self, text: nw.Expr) -> nw.Expr:
        year, month, day = self._date(text)
        length = _first_of(year, month + 1) - _first_of(year, month)
        return self.matches(text) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= length)

    def _time(self, text: nw.Expr) -> tuple[nw.Expr, nw.Expr]:
        """The time of day in days, and the text after the date."""
        time = text.str.to_lowercase().str.replace_all(
            f"^{_WEEKDAY}{_ORDERS[self.order]}[t, ]*", ""
        )
        clock = _clock_days(time.str.replace_all("[^0-9:.].*$", ""))
        # With am or pm, 12 counts as 0, and pm adds half a day.
        is_twelve = (clock >= 0.5).cast(nw.Float64)
        is_pm = time.str.contains("pm").cast(nw.Float64)
        return clock + time.str.contains("[ap]m").cast(nw.Float64) * (is_pm - is_twelve) / 2, time

    def value(self, text: nw.Expr) -> nw.Expr:
        year, month, day = self._date(text)
        clock, time = self._time(text)
        # The zone's shift is written +hh or +hhmm. It becomes hh.mm, and then hours.
        zone = time.str.replace_all("^[^-+]*", "").str.replace_all(":", "")
        shift = _number(zone, 0).fill_null(0)
        shift = nw.when(zone.str.len_chars() > 3).then(shift / 100).otherwise(shift)
        hours = shift.floor() + (shift - shift.floor()) / 0.6
        east = 1 - 2 * zone.str.contains("-").cast(nw.Float64)
        return _first_of(year, month) + day - 1 + clock - east * hours / 24

    def why_not(self, cell: str) -> str:
        return "is a date that does not exist, or is not written like the rest"


@dataclass(frozen=True)
class CompactDates(Dates):
    """Moments without dashes and colons."""

    order: str = "ymd"
    named_months: bool = False

    def _time(self, text: nw.Expr) -> tuple[nw.Expr, nw.Expr]:
        time = text.str.to_lowercase().str.slice(9, 40)
        digits = time.str.replace_all("[^0-9.].*$", "")
        # hhmm is padded to hhmmss.
        clock = digits.cast(nw.Float64) * (1 + 99 * (digits.str.len_chars() == 4).cast(nw.Float64))
        hh = (clock / 10_000).floor()
        hhmm = (clock / 100).floor()
        seconds = 3600 * hh + 60 * (hhmm - 100 * hh) + (clock - 100 * hhmm)
        return seconds / 86_400, time

    def matches(self, text: nw.Expr) -> nw.Expr:
        return text.str.contains(COMPACT)

    def _date(self, text: nw.Expr) -> tuple[nw.Expr, nw.Expr, nw.Expr]:
        digits = nw.when(text.str.contains("^[0-9]{8}")).then(text)
        year = digits.str.slice(0, 4).cast(nw.Float64)
        month = digits.str.slice(4, 2).cast(nw.Float64)
        day = digits.str.slice(6, 2).cast(nw.Float64)
        return year, month, day


def date_readers(named_months: bool) -> list[Dates]:
    return [*(Dates(order, named_months) for order in _ORDERS), CompactDates()]


NAMED_MONTH = f"(?i){_MONTH}"


@dataclass(frozen=True)
class Durations:
    """Text such as 2 days, 2d 06:00:00 or 54:00:00."""

    def reads(self, text: nw.Expr) -> nw.Expr:
        return text.str.contains(DURATION)

    def value(self, text: nw.Expr) -> nw.Expr:
        days = nw.when(text.str.contains("d")).then(text.str.replace_all(" ?d.*$", ""))
        clock = text.str.replace_all(f"^{_DAYS}(?:s?,? [+]?|s?$)", "")
        return days.cast(nw.Float64).fill_null(0) * _one(text) + _clock_days(clock)

    def why_not(self, cell: str) -> str:
        return "is not a duration like the rest"


def _one(text: nw.Expr) -> nw.Expr:
    """1, or null where the text is."""
    return nw.when(~text.is_null()).then(nw.lit(1.0, nw.Float64()))


def as_date(days: float) -> date:
    """From days since 1970."""
    return date(1970, 1, 1) + timedelta(days)
