from monarch.simulator import Device

FREE = 1e18
MIB = 2**20
_RATES = "flops flops_32 memory_bandwidth memory link_bandwidth network_bandwidth host_bandwidth"
_LATENCIES = "op_latency link_latency network_latency host_latency"


def device(**figures):
    """All that is not named costs next to nothing."""
    free = dict.fromkeys(_RATES.split(), FREE) | dict.fromkeys(_LATENCIES.split(), 0)
    return Device("test", **free | figures)
