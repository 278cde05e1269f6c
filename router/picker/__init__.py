"""A front door for gateways: the endpoint picker protocol. It needs the `picker` extra."""

import os

# gRPC reads it on import. Its fork handlers would pause it whenever a worker process is started.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
