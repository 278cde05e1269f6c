"""An engine's preStop hook: has every router drain this pod, and waits until it may stop."""

import argparse
import contextlib
import http.client
import json
import os
import select
import socket
import threading
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--routers", help="a name with the address of every router")
parser.add_argument("--admin-port", type=int)
parser.add_argument("--port", help="the engine's")
parser.add_argument("--wait", type=float, help="seconds in all")
parser.add_argument("--notice", type=float, help="seconds for routers that do not answer to notice")
parser.add_argument("--patience", type=float, default=10, help="seconds for a sign of life")
options = parser.parse_args()
started, routers, answered = time.monotonic(), set(), set()


def send(router, method, body=None):
    connection = http.client.HTTPConnection(router, options.admin_port, timeout=options.patience)
    connection.request(method, "/drain", body)
    return connection


def drain(router):
    host = os.environ["WARMROUTE_POD_IP"]
    url = f"http://[{host}]:{options.port}" if ":" in host else f"http://{host}:{options.port}"
    with contextlib.suppress(OSError, http.client.HTTPException):
        connection = send(router, "POST", json.dumps({"url": url}))
        # A long wait is normal, so only another request can show that the router is gone.
        while not select.select([connection.sock], [], [], options.patience / 2)[0]:
            send(router, "GET").getresponse().read()
        if connection.getresponse().status in (200, 404):
            answered.add(router)


def drain_all():
    with contextlib.suppress(OSError):
        routers.update(one[4][0] for one in socket.getaddrinfo(options.routers, options.admin_port))
    threads = [threading.Thread(target=drain, args=[one], daemon=True) for one in routers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


everything = threading.Thread(target=drain_all, daemon=True)
everything.start()
everything.join(options.wait)
if not routers or answered != routers:
    time.sleep(max(0, started + options.notice - time.monotonic()))
