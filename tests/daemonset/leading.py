"""The real controller on the API server's stand-in, with a thread that holds its scheduler's Lease."""

import contextlib
import json
import socket
import subprocess
import threading
import time
import urllib.request

from fairslice.controller import certificates
from fairslice.core.requests.request import SCHEDULER
from hack.cluster.helm import NAMESPACE
from hack.cluster.waiting import wait_until
from hack.harness.standalone import FAIRSLICE


class LeadingController:
    def __init__(self, folder, api, **settings):
        api.put("secrets", {"metadata": {"namespace": NAMESPACE, "name": certificates.NAME}})
        for kind in "mutating", "validating":
            api.put(f"{kind}webhookconfigurations", {"metadata": {"name": "fairslice"}})
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        config_path = folder / "config.yaml"
        config_path.write_text(json.dumps({"version": 1} | settings))
        ports = {"metrics": self.port, "webhook": 0, "extender": 0}
        addresses = [f"--{name}-address=127.0.0.1:{port}" for name, port in ports.items()]
        options = [f"--config={config_path}", f"--kubeconfig={api.kubeconfig}", *addresses]
        self._process = subprocess.Popen([*FAIRSLICE, "controller", *options])
        self._renewer = threading.Thread(target=self._renew, args=[api])
        self._renewer.start()
        wait_until("the controller leads", self._leads)

    def _leads(self):
        with contextlib.suppress(OSError):
            return "controller_leader 1" in self.metrics()
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._process.kill()
        self._renewer.join()

    def metrics(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}/metrics", timeout=30) as response:
            return response.read().decode()

    def _renew(self, api):
        while self._process.poll() is None:
            spec = {"holderIdentity": f"{socket.gethostname()}_test", "renewTime": str(time.time())}
            api.put("leases", {"metadata": {"namespace": NAMESPACE, "name": SCHEDULER}, "spec": spec})
            time.sleep(0.3)
