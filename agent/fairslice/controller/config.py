"""The controller's configuration file."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fairslice.core.accounting.bills import LONGEST_SCRAPE_INTERVAL_S, USUAL_SCRAPE_INTERVAL_S
from fairslice.core.ecosystem.translation import System
from fairslice.core.pools.model import Settings
from fairslice.core.scheduling.gang_costs import ZONE_LABEL
from fairslice.core.units import SECOND
from fairslice.files.config_files import Section, Version

_USUAL = Settings()
DEFAULT_SERVICE = "fairslice"
_YEAR_S = 365 * 86_400


class Toleration(Section):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class PoolsConfig(Section):
    minimum_run_seconds: float = Field(default=_USUAL.minimum_run_ns / SECOND, ge=0, le=_YEAR_S)
    promise_timeout_seconds: float = Field(default=_USUAL.promise_timeout_ns / SECOND, ge=1, le=_YEAR_S)
    gang_timeout_seconds: float = Field(default=_USUAL.gang_timeout_ns / SECOND, ge=1, le=_YEAR_S)
    longest_grace_seconds: float = Field(default=_USUAL.longest_grace_ns / SECOND, ge=1, le=_YEAR_S)
    patience_seconds: float = Field(default=_USUAL.patience_ns / SECOND, ge=0, le=_YEAR_S)
    budget_patience_seconds: float = Field(default=_USUAL.budget_patience_ns / SECOND, ge=0, le=_YEAR_S)
    usage_half_life_seconds: float | None = Field(default=None, ge=1, le=_YEAR_S)
    preemptible_classes: tuple[str, ...] = ()

    @property
    def settings(self) -> Settings:
        times = {
            key.replace("_seconds", "_ns"): round(value * SECOND)
            for key, value in self
            if key.endswith("_seconds") and value is not None
        }
        return Settings(**times, preemptible_classes=self.preemptible_classes)


class CloudsConfig(Section):
    """For each service, the entry of clouds.yaml to use it with. One that has none is not used."""

    keystone: str | None = Field(default=None, min_length=1)
    placement: str | None = Field(default=None, min_length=1)
    nova: str | None = Field(default=None, min_length=1)
    ironic: str | None = Field(default=None, min_length=1)


class OpenStackConfig(Section):
    clouds: CloudsConfig
    clouds_file: Path = Path("/etc/openstack/clouds.yaml")
    cluster: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")
    service: str = Field(default=DEFAULT_SERVICE, min_length=1)
    interval_seconds: float = Field(default=60, ge=1, le=86_400)
    gpu_aliases: tuple[str, ...] = ("*gpu*",)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not any(cloud for _, cloud in self.clouds):
            raise ValueError(
                "clouds is empty: name an entry of clouds.yaml for a service, like `keystone: mine`"
            )
        if self.clouds.placement and not self.cluster:
            raise ValueError("clouds.placement needs cluster, a name that no other cluster in the cloud has")
        return self


class ControllerConfig(Section):
    version: Version
    mode: Literal["controller", "kai"] = "controller"
    dra: bool = False
    policy: Literal["pack", "spread"] = "pack"
    gang_zone_label: str = ZONE_LABEL
    translate: tuple[System, ...] = ()
    stranded_seconds: float = Field(default=60, ge=1, le=_YEAR_S)
    runtime_class_name: str | None = Field(default=None, min_length=1)
    tolerations: tuple[Toleration, ...] = (
        Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule"),
    )
    # JupyterHub's chart, and GKE's autoscaling profiles, name these in pods that their users cannot edit.
    take_over_schedulers: tuple[str, ...] = ("*user-scheduler", "gke.io/*-scheduler")
    stand_ins: bool = True
    empty_group_selector: dict[str, str] = Field(default_factory=dict)
    pools: PoolsConfig = PoolsConfig()
    scrape_interval_seconds: float = Field(
        default=USUAL_SCRAPE_INTERVAL_S, gt=0, le=LONGEST_SCRAPE_INTERVAL_S
    )
    openstack: OpenStackConfig | None = None

    @property
    def added_tolerations(self) -> list[dict[str, Any]]:
        return [each.model_dump(by_alias=True, exclude_none=True) for each in self.tolerations]

    @model_validator(mode="after")
    def _openstack_needs_pools(self) -> Self:
        if self.openstack and self.mode != "controller":
            raise ValueError("openstack needs mode controller: remove one of the two")
        return self


DEFAULTS = ControllerConfig(version="1")
