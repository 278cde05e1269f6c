"""Picks renderers by context length: a short one refuses a long prompt, or truncates it more."""

from router.fleet.backend import Backend
from router.protocol.request import Request

_TEMPLATE_TOKENS = 512


def able_to_render(
    servers: list[Backend], engines: list[Backend], request: Request, was_refused: bool
) -> list[Backend]:
    """Engines replace render servers only after a refusal, or if the request may be truncated."""
    outline = request.outline()
    # No token is shorter than a byte, while a media item may have any length.
    most = max(outline.text_bytes + _TEMPLATE_TOKENS, request.max_output_tokens or 0)
    is_bounded = not (was_refused or outline.media_at)
    if is_bounded and (holding := [one for one in servers if one.max_model_len >= most]):
        return holding
    longest = max((one.max_model_len for one in servers), default=0)
    if servers and (was_refused or request.truncates):
        servers = [one for one in engines if one.usable and one.max_model_len > longest] or servers
        longest = max(one.max_model_len for one in servers)
    return [one for one in servers if one.max_model_len == longest]
