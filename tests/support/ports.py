"""Ports that stay a mock's own while it is stopped.

The kernel may hand a closed port to any other socket on the machine. The mock then cannot start
again, and the router that probes it meets a stranger.
"""

from contextlib import ExitStack

from router.tools.demo import children

reservations = ExitStack()  # closed after each test


def reserved_port(host="127.0.0.1"):
    return reservations.enter_context(children.reserved_port(host))
