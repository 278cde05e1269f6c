"""The status page and the report of `analyze`. Each is one document that loads nothing else."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from typing import Any

# They share one scope, in this order.
_SHARED = ("elements.js", "insight.js", "curve.js")
_STATUS = (*_SHARED, "history.js", "overview.js", "tables.js", "explain.js", "main.js")
_REPORT = (*_SHARED, "report.js")


def status_page() -> tuple[bytes, dict[str, str]]:
    """Its body and headers."""
    page, policy = _assemble("index.html", _STATUS)
    return page.encode(), {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": f"{policy}; connect-src 'self'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }


def report_page(report: dict[str, Any]) -> bytes:
    page, policy = _assemble("report.html", _REPORT)
    page = page.replace("/*policy*/", html.escape(policy))
    return page.replace("/*report*/", json.dumps(report).replace("<", "\\u003c")).encode()


def _assemble(name: str, scripts: tuple[str, ...]) -> tuple[str, str]:
    """The page, and its content security policy."""
    style, script = _read("style.css") + _read("insight.css"), "\n".join(map(_read, scripts))
    page = _read(name).replace("/*style*/", style).replace("/*script*/", script)
    policy = (
        "default-src 'none'",
        f"script-src '{_digest(script)}'",
        f"style-src '{_digest(style)}'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        # With these the browser refuses to parse any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return page.replace("<!--causes-->", _read("causes.html")), "; ".join(policy)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
