"""The status page: one reply, so that it needs no other route and works under any path prefix."""

import base64
import hashlib
from importlib.resources import files

# They share one scope, in this order.
_SCRIPTS = ("elements.js", "history.js", "overview.js", "tables.js", "explain.js", "main.js")


def status_page() -> tuple[bytes, dict[str, str]]:
    """Its body and headers."""
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    page = _read("index.html").replace("/*style*/", style).replace("/*script*/", script)
    policy = (
        "default-src 'none'",
        f"script-src '{_digest(script)}'",
        f"style-src '{_digest(style)}'",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these the browser refuses to parse any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return page.encode(), {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
