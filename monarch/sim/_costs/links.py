"""The time of a collective, on the links within hosts and the network between them."""

import math

from monarch.sim._costs.device import Device


def collective_seconds(device: Device, kind: str, size_bytes: int, ranks: int, hosts: int) -> float:
    """`size_bytes` is that of the whole tensor, of which a rank may hold only a share."""
    if ranks == 1:
        return 0.0
    local = ranks / hosts
    latency_s = (ranks - hosts) * device.link_latency + (hosts - 1) * device.network_latency
    if kind == "all_to_all":  # the two kinds of link work side by side
        near_s = (local - 1) / device.link_bandwidth
        far_s = (ranks - local) / device.network_bandwidth
        return latency_s + size_bytes / ranks * max(near_s, far_s)
    # NCCL runs a ring through each rank's network card, so a host's ranks pool them.
    bandwidth = min(
        device.link_bandwidth if local > 1 else math.inf,
        local * device.network_bandwidth if hosts > 1 else math.inf,
    )
    if kind in ("broadcast", "reduce", "send"):
        return latency_s + size_bytes / bandwidth
    ring_s = latency_s + (ranks - 1) / ranks * size_bytes / bandwidth
    if kind not in ("all_reduce", "barrier"):
        return ring_s
    depth = math.ceil(math.log2(hosts))
    tree_s = (local - 1) * device.link_latency + depth * device.network_latency
    return 2 * min(ring_s, tree_s + size_bytes / bandwidth)
