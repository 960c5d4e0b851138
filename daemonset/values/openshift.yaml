# OpenShift with NVIDIA's GPU Operator. Give gpu-operator.yaml first, and then this file.
#
# Its autoscaler cannot be told the slices of an empty MachineSet. Keep one node in each, or set
# controller.config.emptyGroupSelector to a label that the MachineSet gives its nodes.
openshift: true
agent:
  # It then has the SELinux type spc_t, whose sockets ordinary containers may connect to.
  privileged: true
