"""`--workers`: processes that hold the connections, while the main one makes every decision.

The main process runs `Proxy.forward` as ever, on a client and a relay that stand for a worker's.
So there is one index, one ledger and one queue, and no setting knows of workers. A worker does what
grows with bytes and tokens: HTTP, TLS, the relay of chunks, and the parsing of bodies and renders.
"""
