"""Ports at which the ranks of a node's servers meet.

Left alone, each server draws one when it starts and binds it much later, so two can draw the same.
"""

import random
import socket
from collections.abc import Container

from megatron_nvfp4.errors import RunError

# Below those that the kernel gives to connections, one of which could take the port in the meantime.
_PORTS = range(20000, 29000)


def free_ports(count: int, taken: Container[int]) -> list[int]:
    found: list[int] = []
    for port in random.sample(_PORTS, len(_PORTS)):
        if port not in taken and _is_free(port):
            found.append(port)
        if len(found) == count:
            return found
    raise RunError(f"This node has no {count} free ports from {_PORTS[0]} to {_PORTS[-1]}. Free some.")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
