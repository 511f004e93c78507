"""Ports at which the ranks of a node's servers meet.

Left alone, each server draws one when it starts and binds it much later, so two can draw the same. Under
data-parallel attention it counts on from its own port, into those of the next server.
"""

import random
import socket
from collections.abc import Container

from megatron_nvfp4.errors import RunError

# SGLang takes ports up to 13 above that of `--dist-init-addr`.
BLOCK_SIZE = 16
# Below those that the kernel gives to connections, one of which could take the port in the meantime.
_PORTS = range(20000, 29000)


def free_blocks(count: int, taken: Container[int]) -> list[range]:
    found: list[range] = []
    starts = range(_PORTS.start, _PORTS.stop - BLOCK_SIZE + 1, BLOCK_SIZE)
    for block in (range(start, start + BLOCK_SIZE) for start in random.sample(starts, len(starts))):
        if all(port not in taken and _is_free(port) for port in block):
            found.append(block)
        if len(found) == count:
            return found
    raise RunError(f"This node has too few free ports from {_PORTS[0]} to {_PORTS[-1]}. Free some.")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
