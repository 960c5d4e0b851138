"""When a schedule holds: weekdays and hours, by the clock on the wall in a named time zone."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from fairslice.core.errors import InputError
from fairslice.core.requests.fields import Field, shown

SPAN_KEYS = ("days", "hours", "timeZone")
DAY_MINUTES = 24 * 60

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DASH = r"\s*[-\N{EN DASH}]\s*"
_TIME = r"([0-9]{1,2})(?::([0-5][0-9]))?"


@dataclass(frozen=True)
class Span:
    """A span that ends before it starts runs past midnight, and belongs to the day on which it starts."""

    zone: ZoneInfo
    days: frozenset[int]  # Monday is 0
    start_minute: int
    end_minute: int

    def holds(self, now: datetime) -> bool:
        local = now.astimezone(self.zone)
        day, minute = local.weekday(), local.hour * 60 + local.minute
        if self.start_minute < self.end_minute:
            return day in self.days and self.start_minute <= minute < self.end_minute
        if minute >= self.start_minute:
            return day in self.days
        return minute < self.end_minute and (day - 1) % 7 in self.days


def read_span(schedule: Field) -> Span | None:
    zone = schedule["timeZone"].read(_zone, if_missing="name one, like Europe/Berlin or UTC")
    days = {day for each in schedule["days"].items("[Mon-Fri]", most=7) for day in each.read(_days) or ()}
    if schedule["days"].value == []:
        schedule["days"].refuse("names no day: write it like [Mon-Fri], or leave it out for every day")
    start_minute, end_minute = schedule["hours"].read(_hours) or (0, DAY_MINUTES)
    return Span(zone, frozenset(days or range(7)), start_minute, end_minute) if zone else None


def _days(value: object) -> list[int]:
    names = re.split(_DASH, value.strip().lower()) if isinstance(value, str) else []
    ends = [place for name in names for place, day in enumerate(_DAYS) if name[2:] and day.startswith(name)]
    if len(ends) != len(names) or len(ends) not in (1, 2):
        raise InputError(f"{shown(value)} is not a day or a range of days: write it like Sat or Mon-Fri")
    return [(ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1)]


def _hours(value: object) -> tuple[int, int]:
    if isinstance(value, str) and (match := re.fullmatch(_TIME + _DASH + _TIME, value.strip())):
        start, end = (int(match[hour]) * 60 + int(match[hour + 1] or 0) for hour in (1, 3))
        if start == end:
            raise InputError(f"{shown(value)} ends when it starts: leave hours out for the whole day")
        if start < DAY_MINUTES and end <= DAY_MINUTES:
            return start, end
    raise InputError(f"{shown(value)} is not a span of hours: write it like 9-18 or 22:30-06:00")


def _zone(value: object) -> ZoneInfo:
    if isinstance(value, str) and (name := _zone_names().get(value.strip().lower())):
        return ZoneInfo(name)
    raise InputError(f"{shown(value)} is not a time zone: use an IANA name, like Europe/Berlin or UTC")


@cache
def _zone_names() -> dict[str, str]:
    # `localtime` would mean one thing where a file is checked, and another in the controller.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
