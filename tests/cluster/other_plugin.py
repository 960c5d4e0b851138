"""`other_plugin.py RESOURCE ID...` is a device plugin that offers these devices, and registers once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from fairslice._proto import deviceplugin_pb2 as pb
from fairslice._proto import deviceplugin_pb2_grpc as rpc

FOLDER = "unix:/var/lib/kubelet/device-plugins"


class Plugin(rpc.DevicePluginServicer):
    def GetDevicePluginOptions(self, request, context):
        return pb.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        yield pb.ListAndWatchResponse(devices=[pb.Device(id=each, health="Healthy") for each in sys.argv[2:]])
        threading.Event().wait()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor())
    rpc.add_DevicePluginServicer_to_server(Plugin(), server)
    server.add_insecure_port(f"{FOLDER}/other.sock")
    server.start()
    kubelet = grpc.insecure_channel(f"{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")])
    request = pb.RegisterRequest(version="v1beta1", endpoint="other.sock", resource_name=sys.argv[1])
    rpc.RegistrationStub(kubelet).Register(request)
    server.wait_for_termination()
