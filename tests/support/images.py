"""Real image files, a host for them, and an engine that caches them by `uuid` as vLLM does."""

import base64
import io

from PIL import Image

from tests.support.replies import answer

CACHE_MISS = {"error": {"message": "Cache miss for image at index 0 but data is not provided."}}


def image_file(shade, kind="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (8, 6), (shade, 2, 3)).save(file, kind)
    return file.getvalue()


def image_part(source, **fields):
    """`source` is a file, which goes inline, or a URL."""
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source}, **fields}


def parts_of(seen):
    return [part for part in seen.json["messages"][0]["content"] if part["type"] != "text"]


def forms_of(seen):
    """How each image arrived."""
    sources = [(part.get("image_url") or {}).get("url", "") for part in parts_of(seen)]
    return [{"data": "inline", "http": "url", "": "uuid"}[source[:4]] for source in sources]


def remember_images(backend):
    """Returns its processor caches, by kind of request. It refuses a bare `uuid` not in them."""
    caches = {"generate": set(), "render": set()}
    for kind, cache in caches.items():
        usual = backend.always.get(kind, backend.as_usual)

        async def handler(seen, cache=cache, usual=usual):
            for part in parts_of(seen) if b'"image_url"' in seen.body else ():
                if part["image_url"]:
                    cache.add(part.get("uuid"))
                elif part["uuid"] not in cache:
                    return await answer(400, CACHE_MISS)(seen)
            return await usual(seen)

        backend.always[kind] = handler
    return caches
