"""The process that reads large bodies. A JSON parser holds the GIL, so a thread would not do.

Each message, in either direction, is two lengths, a pickle, and a body.
"""

import os
import pickle
import struct
import sys

from router.protocol.errors import ApiError
from router.protocol.request import Request, read_request

LENGTHS = struct.Struct("<QQ")


def main() -> None:
    # It outlasts a Ctrl-C, for the drain, and ends with its input. In a session of its own, Linux
    # would give it half of the core whatever its niceness.
    os.setpgid(0, 0)
    os.nice(10)  # where it shares a core with the router, open streams come first
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while len(lengths := source.read(LENGTHS.size)) == LENGTHS.size:
        pickle_bytes, body_bytes = LENGTHS.unpack(lengths)
        path, caller = pickle.loads(source.read(pickle_bytes))
        result: Request | ApiError
        edited = b""
        try:
            result = read_request(path, source.read(body_bytes), caller)
            edited = result.edited_body or b""
            result.outline()
            result.let_go_of_body()
        except ApiError as error:
            result = error.with_traceback(None)
        pickled = pickle.dumps(result)
        sink.writelines([LENGTHS.pack(len(pickled), len(edited)), pickled, edited])
        sink.flush()


if __name__ == "__main__":
    main()
