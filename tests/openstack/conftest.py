"""One cloud serves these tests. Each makes projects, users and names of its own."""

import asyncio
import contextlib
import secrets

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import OpenStackConfig
from fairslice.controller.openstack.sync import OpenStackSync
from fairslice.core.placement.placer import Placer
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.kube.api import Api
from hack.harness.background import Background
from hack.openstack.cloud import Cloud, obstacle
from tests.native.tools import unavailable


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    if reason := obstacle():
        unavailable(reason)
    # Small enough that Keystone cuts most lists of limits short.
    with Cloud(tmp_path_factory.mktemp("cloud"), list_limit=4) as cloud:
        cloud.add_user("reader", "reader", system_scope="all")
        cloud.add_application_credential("service", "service", cloud.add_project())
        yield cloud


@pytest.fixture
def run(cloud):
    """`fairslice openstack ...`"""

    def run(*words, os_cloud="admin", file=cloud.clouds_file):
        return CliRunner().invoke(
            main, ["openstack", *words, f"--clouds-file={file}", f"--os-cloud={os_cloud}"]
        )

    return run


@pytest.fixture
def service(run):
    """The type of a service whose limits are registered."""
    name = secrets.token_hex(4)
    assert run("register", f"--service={name}").exit_code == 0
    return name


class Syncing:
    """The controller's view and its sync, without the rest."""

    def __init__(self, api):
        self.leads, self.view = True, ClusterCache(SchedulerCache(Placer()))
        self._api, self._background, self._task = api, Background(), None

    def start(self, **config):
        async def run():
            async with Api(self._api.kubeconfig) as api:
                settings = OpenStackConfig.model_validate({"intervalSeconds": 1, **config})
                self._sync = OpenStackSync(settings, api, self.view, lambda: self.leads and self.view.synced)
                started.set()
                await asyncio.gather(self.view.run(api), self._sync.run())

        async def begin():
            self._task = asyncio.create_task(run())
            await asyncio.wait_for(started.wait(), 60)

        started = asyncio.Event()
        self._background.run(begin())

    def metric(self, name):
        """By the values of its labels."""
        families = self._background.call(lambda: list(self._sync.collect()))
        samples = [each for family in families for each in family.samples if each.name.endswith(name)]
        return {"/".join(each.labels.values()): each.value for each in samples}

    def stop(self):
        async def end():
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

        if self._task:
            self._background.run(end())
        self._background.close()


@pytest.fixture
def syncing(api):
    syncing = Syncing(api)
    yield syncing
    syncing.stop()
