"""Starts a user's server with the real KubeSpawner, set as JupyterHub's chart sets it in a release named
`lab`.

python spawn_notebook.py NAMESPACE IMAGE LABELS COMMAND...
"""

import asyncio
import json
import sys
from types import SimpleNamespace

from jupyterhub.objects import Hub, Server
from kubespawner import KubeSpawner
from traitlets.config import Config


async def main(namespace, image, labels, *command):
    config = Config()
    config.KubeSpawner = Config(
        namespace=namespace,
        image=image,
        cmd=list(command),
        scheduler_name="lab-user-scheduler",
        uid=1000,
        fs_gid=100,
        allow_privilege_escalation=False,
        automount_service_account_token=False,
        mem_guarantee="64M",
        extra_labels={"hub.jupyter.org/network-access-hub": "true", **json.loads(labels)},
        tolerations=[
            {"key": key, "operator": "Equal", "value": "user", "effect": "NoSchedule"}
            for key in ("hub.jupyter.org/dedicated", "hub.jupyter.org_dedicated")
        ],
        node_affinity_preferred=[
            {
                "weight": 100,
                "preference": {
                    "matchExpressions": [
                        {"key": "hub.jupyter.org/node-purpose", "operator": "In", "values": ["user"]}
                    ]
                },
            }
        ],
        # The chart's own runs iptables.
        init_containers=[
            {
                "name": "block-cloud-metadata",
                "image": image,
                "command": ["true"],
                "securityContext": {"privileged": True, "runAsUser": 0},
            }
        ],
        # What the administrator adds.
        extra_resource_limits={"fairslice.io/gpu-memory": "4Gi"},
        volumes=[{"name": "program", "configMap": {"name": "program"}}],
        volume_mounts=[{"name": "program", "mountPath": "/program"}],
        start_timeout=90,
        extra_pod_config={"terminationGracePeriodSeconds": 1},
    )
    user = SimpleNamespace(name="user1", escaped_name="user1", id=1, url="/user/user1/", server=Server())
    spawner = KubeSpawner(hub=Hub(), user=user, config=config, api_token="none", oauth_client_id="none")
    await spawner.start()
    print(spawner.pod_name)
    await KubeSpawner._stop_all_reflectors()


asyncio.run(main(*sys.argv[1:]))
