"""The front end for the kubelet's device plugin API."""
