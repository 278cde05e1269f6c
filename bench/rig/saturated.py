"""The router as it runs when its core is full: the analysis of misses gets no idle time."""

from router.cli.main import main
from router.routing import recorder

if __name__ == "__main__":
    assert recorder.IDLE_SHARE
    recorder.IDLE_SHARE = 0.0
    main()
