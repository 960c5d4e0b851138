"""The agent's configuration file."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from fairslice.core.accounting.bills import LONGEST_SCRAPE_INTERVAL_S, USUAL_SCRAPE_INTERVAL_S
from fairslice.core.arbitration.gates import DEFAULT_WINDOW_NS
from fairslice.core.arbitration.turns import ArbiterSettings
from fairslice.core.devices.gpus import INTEGRATED_FRACTION, Gpu, Sharing, is_named, parse_name
from fairslice.core.errors import InputError
from fairslice.core.tenants.tenant import Enforcement
from fairslice.core.units import MS, parse_bytes
from fairslice.files.config_files import Section, Version


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("write an absolute path")
    return path


HostPath = Annotated[Path, AfterValidator(_absolute)]
GpuName = Annotated[int | str, BeforeValidator(parse_name)]


class GpuChoice(Section):
    include: tuple[GpuName, ...] | None = Field(default=None, min_length=1)
    exclude: tuple[GpuName, ...] = ()


def _list_or_all(value: object) -> object:
    """Checked here, since a union's errors would name each of its branches."""
    if isinstance(value, list | tuple):
        return tuple(map(parse_name, value))
    if str(value).lower() != "all":
        raise ValueError("write a list of GPUs, or the word all")
    return "all"


GpuList = Annotated[tuple[int | str, ...] | Literal["all"], BeforeValidator(_list_or_all)]


class EvictionConfig(Section):
    over_quota_seconds: float | None = Field(default=None, ge=1)
    kernel_seconds: float | None = Field(default=None, ge=1)
    gpu_fault_seconds: float | None = Field(default=None, ge=1)
    recall_seconds: float | None = Field(default=None, ge=1)


def _size(value: object) -> int:
    try:
        return parse_bytes(str(value))
    except InputError as error:
        raise ValueError(str(error)) from None


class ElasticConfig(Section):
    resize: bool = True
    gpus: GpuList = ()
    max_ratio: float = Field(default=4, ge=1, le=1000)
    idle_seconds: float = Field(default=10, ge=0.5)
    recall_seconds: float = Field(default=30, ge=1, le=3600)
    wake_seconds: float = Field(default=600, ge=1, le=86_400)
    host_memory: Annotated[int, BeforeValidator(_size), WithJsonSchema({"type": "string"})] | None = None

    def lends(self, card: Gpu) -> bool:
        return self.gpus == "all" or is_named(card.index, card.whole_uuid, self.gpus)


class AgentConfig(Section):
    version: Version
    mode: Literal["node", "controller", "kai"] = "node"
    api: Literal["device-plugin", "dra"] = "device-plugin"
    kai_reservation_namespace: str = "kai-resource-reservation"
    # YAML reads a bare `off` as false.
    enforcement: Annotated[Enforcement, BeforeValidator(lambda value: "off" if value is False else value)] = (
        "enforce"
    )
    injection: Literal["auto", "envvar", "cdi", "volume-mounts", "host-paths"] = "auto"
    cdi_kind: str = Field(default="nvidia.com/gpu", pattern=r"^[\w.-]+/[\w.-]+$")
    cdi_dir: HostPath = Path("/var/run/cdi")
    driver_root: HostPath | None = None
    host_root: HostPath | None = None
    gpus: GpuChoice = GpuChoice()
    integrated_memory_fraction: float = Field(default=INTEGRATED_FRACTION, gt=0, le=0.95)
    mig: bool = False
    mps: GpuList = ()
    hybrid: GpuList = ()
    elastic: ElasticConfig = ElasticConfig()
    kubelet_root: HostPath = Path("/var/lib/kubelet")
    cgroup_root: HostPath | None = None
    config_drive: HostPath | None = None
    confirm_before_start: bool = False
    numa_hints: bool = False
    pacing_window_ms: float = Field(default=DEFAULT_WINDOW_NS / MS, ge=0.5, le=100)
    guests: bool = True
    long_kernel_seconds: float = Field(default=10, ge=1)
    probation_seconds: float = Field(default=30, ge=1)
    scrape_interval_seconds: float = Field(
        default=USUAL_SCRAPE_INTERVAL_S, gt=0, le=LONGEST_SCRAPE_INTERVAL_S
    )
    evict_after: EvictionConfig = EvictionConfig()
    evict_for_neighbours: bool = True
    follow_driver_upgrades: bool = True
    keep_busy_node: bool = True

    @model_validator(mode="after")
    def _needs_driver_root(self) -> Self:
        if self.injection == "host-paths" and self.driver_root is None:
            raise ValueError("injection: host-paths needs driverRoot, the folder that holds the driver")
        return self

    @model_validator(mode="after")
    def _kai_shares_whole_cards_in_time(self) -> Self:
        if self.mode == "kai" and (self.mig or self.mps or self.hybrid):
            raise ValueError(
                "mig, mps and hybrid do not work in mode kai, where KAI gives the GPU: remove them"
            )
        return self

    @model_validator(mode="after")
    def _kai_books_the_memory(self) -> Self:
        if self.mode == "kai" and self.elastic.gpus:
            raise ValueError("elastic.gpus does not work in mode kai, where KAI books the memory: remove it")
        return self

    @model_validator(mode="after")
    def _dra_gives_gpus_by_itself(self) -> Self:
        if self.api == "dra" and self.mode == "kai":
            raise ValueError("api: dra does not work in mode kai, where KAI gives the GPU: remove it")
        if self.api == "dra" and self.injection not in ("auto", "host-paths"):
            raise ValueError("api: dra writes its own CDI files: set injection to auto")
        return self

    @model_validator(mode="after")
    def _shares_each_gpu_one_way(self) -> Self:
        if self.mps == self.hybrid == "all" or set(self.mps) & set(self.hybrid):
            raise ValueError("mps and hybrid name the same GPU: remove it from one of them")
        return self

    @property
    def policy(self) -> ArbiterSettings:
        return ArbiterSettings(round(self.pacing_window_ms * MS), self.guests, self.enforcement == "enforce")

    @property
    def cgroups(self) -> Path | None:
        return self.cgroup_root or (self.host_root and self.host_root / "sys/fs/cgroup")

    @property
    def named_gpus(self) -> set[int | str]:
        lists = self.gpus.include or (), self.gpus.exclude, self.mps, self.hybrid, self.elastic.gpus
        return {name for names in lists if names != "all" for name in names}

    def sharing_of(self, card: Gpu) -> Sharing:
        """A list that names the card goes before the word `all`."""
        if card.instance or self.enforcement != "enforce":
            return "turns"
        choices: dict[Sharing, GpuList] = {"mps": self.mps, "hybrid": self.hybrid}
        named = [
            way for way, gpus in choices.items() if gpus != "all" and is_named(card.index, card.uuid, gpus)
        ]
        return next(iter(named or [way for way, gpus in choices.items() if gpus == "all"]), "turns")

    def with_driver(self, root: Path) -> "AgentConfig":
        return self.model_copy(update={"injection": "host-paths", "driver_root": root})


DEFAULTS = AgentConfig(version="1")
