"""Prometheus's HTTP API, which Thanos, Mimir and VictoriaMetrics also serve."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from yarl import URL

from fairslice.core.errors import InputError

TIMEOUT_S = 300

Labels = dict[str, str]


class PrometheusClient:
    def __init__(self, session: aiohttp.ClientSession, url: URL) -> None:
        self._session, self._url = session, url
        self.warnings: dict[str, None] = {}  # a set, in order

    async def at(self, query: str, time_s: float) -> list[tuple[Labels, float]]:
        found = await self._ask("query", query=query, time=time_s)
        return [(each["metric"], float(each["value"][1])) for each in found]

    async def over(self, query: str, start_s: float, end_s: float, step_s: float) -> dict[float, float]:
        """For a query that gives one series: its values, by time."""
        found = await self._ask("query_range", query=query, start=start_s, end=end_s, step=step_s)
        return {time_s: float(value) for each in found for time_s, value in each["values"]}

    async def _ask(self, verb: str, **fields: str | float) -> list[dict[str, Any]]:
        where = f"Prometheus at {self._url.with_user(None)}"
        try:
            url = self._url.joinpath("api/v1", verb)
            async with self._session.get(
                url, params={key: str(value) for key, value in fields.items()}
            ) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise InputError(
                f"{where} does not answer ({str(error) or 'it timed out'}): check --prometheus"
            ) from None
        except UnicodeError:
            raise InputError(
                "the password in --prometheus must be in Latin-1: use --token-file instead"
            ) from None
        if status in (401, 403):
            raise InputError(f"{where} refuses us with status {status}: give a token with --token-file")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            answer = json.loads(body)
            if answer["status"] != "success":
                raise InputError(
                    f"{where} says {str(answer['error'])[:300]!r}: try a shorter period, or --match"
                )
            self.warnings |= dict.fromkeys(str(each)[:300] for each in answer.get("warnings") or ())
            return list(answer["data"]["result"])
        raise InputError(
            f"{where} gives status {status} and no figures: give the address that has /api/v1 under it"
        )


@contextlib.asynccontextmanager
async def connect(address: str, token: str = "") -> AsyncIterator[PrometheusClient]:
    url = None
    with contextlib.suppress(ValueError):
        url = URL(address if "://" in address else f"http://{address}")
    if not (url and url.host and url.scheme in ("http", "https")):
        raise InputError("--prometheus is not an address: write it like http://localhost:9090")
    if token and (url.user or url.password or not token.isprintable()):
        raise InputError("--token-file must hold one line, and goes with no user in --prometheus")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
        yield PrometheusClient(session, url)
