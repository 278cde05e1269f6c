"""The router as it runs when its core is full: no time is left for optional work."""

from router import cpu
from router.cli.main import main

if __name__ == "__main__":
    assert cpu.SATURATED
    cpu.SATURATED = 0.0
    main()
