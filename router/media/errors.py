"""Why an image cannot be used."""


class MediaError(Exception):
    """`problem` is a clause for the client, to follow the item's name. It never quotes a URL."""

    def __init__(self, problem: str, status: int = 400) -> None:
        super().__init__(problem, status)
        self.problem = problem
        self.status = status

    def __str__(self) -> str:
        return self.problem


def file_too_large(max_bytes: int) -> MediaError:
    return MediaError(f"is larger than the limit of {max_bytes:,} bytes")


def too_busy() -> MediaError:
    return MediaError("cannot be loaded now, because too many images are being loaded", 429)
