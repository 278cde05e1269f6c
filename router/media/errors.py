"""Why an image cannot be used."""

MAX_FILE_BYTES = 32 * 2**20
TOO_BUSY = "cannot be loaded now, because too many images are being loaded"


class MediaError(Exception):
    """`problem` is a clause for the client, to follow the item's name. It never quotes a URL."""

    def __init__(self, problem: str, status: int = 400) -> None:
        super().__init__(problem)
        self.problem = problem
        self.status = status


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise MediaError(f"is larger than the limit of {MAX_FILE_BYTES:,} bytes")
