class BenchError(Exception):
    """The test cannot run. The message is one line for the user, and names the cause."""
