"""Stand-ins for Calico, local-path, KubeVirt, CDI, MetalLB and metrics-server.

They run as one process beside a real API server, on the cluster rig and in the lab guest.
"""
