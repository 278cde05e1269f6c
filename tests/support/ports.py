"""Ports that stay a mock's own while it is stopped.

The kernel may hand a closed port to any other socket on the machine. The mock then cannot start
again, and the router that probes it meets a stranger.
"""

import socket
import sys
from contextlib import ExitStack

reservations = ExitStack()  # closed after each test


def reserved_port(host="127.0.0.1"):
    """Bound without listening: it refuses connections, and a server can still bind it by number."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    holder = reservations.enter_context(socket.socket(family))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":  # where no second socket may bind it
        holder.close()
    return port
