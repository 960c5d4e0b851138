"""The agent's hold on the driver: runs the sampler, replaces one that dies or hangs, and can let go."""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Callable
from pathlib import Path

from fairslice.gpu.driver_files import NVML_LIBRARY, DriverError, DriverFiles
from fairslice.node.devices.driver_finder import DriverFinder
from fairslice.node.devices.samples import LENGTH, Sample, SamplerConfig, frame
from fairslice.service import children

log = logging.getLogger(__name__)

HUNG_S = 30.0
FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 10.0


class SamplerSupervisor:
    """`on_news` gets each sample, or None when `problem` or `released` has changed."""

    def __init__(
        self,
        finder: DriverFinder,
        sampler_config: Callable[[Path | None], SamplerConfig],
        on_news: Callable[[Sample | None], None],
    ) -> None:
        self.files: DriverFiles | None = None
        self.problem: DriverError | None = None  # why NVML does not start
        self.released = False  # no process of ours has the driver open, and none will
        self.finder, self._sampler_config, self._on_news = finder, sampler_config, on_news
        self._release_wanted = False
        self._wish_changed = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._retry_s = FIRST_RETRY_S
        self.longest_retry_s = LONGEST_RETRY_S

    def release(self, wanted: bool) -> None:
        if wanted != self._release_wanted:
            self._release_wanted, self._retry_s = wanted, FIRST_RETRY_S
            self._wish_changed.set()
            if self._writer:
                self._writer.transport.abort()

    def rebrief(self) -> None:
        if self._writer:
            self._writer.write(
                frame(self._sampler_config(self.files.libraries / NVML_LIBRARY if self.files else None))
            )

    async def run(self) -> None:
        while True:
            self._wish_changed.clear()
            if self._release_wanted:
                self.released, self.problem = True, DriverError("it has not answered since it was let go")
                self._on_news(None)
                await self._wish_changed.wait()
                self.released = False
                continue
            try:
                self.files = self.finder.find()
                await self._sample()
            except DriverError as error:
                self.problem = error
                self._on_news(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._retry_s):
                    await self._wish_changed.wait()
            self._retry_s = min(2 * self._retry_s, self.longest_retry_s)

    async def _sample(self) -> None:
        """Returns once the sampler has ended. One that is stuck in the kernel gets no successor."""
        try:
            async with children.started("fairslice.node.devices.sampler") as (reader, self._writer, _):
                self.rebrief()
                while not self._release_wanted:
                    async with asyncio.timeout(HUNG_S):
                        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                        news: Sample | DriverError = pickle.loads(await reader.readexactly(length))
                    if isinstance(news, DriverError):
                        raise news
                    self.problem, self._retry_s = None, FIRST_RETRY_S
                    self._on_news(news)
        except TimeoutError:
            log.error("NVML has not answered for %.0f s; starting it anew", HUNG_S)
        except (OSError, asyncio.IncompleteReadError):
            if not self._wish_changed.is_set():
                log.error("the process that reads NVML has ended; starting it anew")
        finally:
            self._writer = None
