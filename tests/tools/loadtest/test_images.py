import io

import pytest
from PIL import Image

from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.images import ImageMaker, serve_images
from router.tools.loadtest.workloads import image_size


@pytest.mark.parametrize("scale", [1, 0.001])
def test_each_key_has_its_own_pixels(scale):
    maker = ImageMaker(*image_size(scale))
    images = [Image.open(io.BytesIO(maker.jpeg(key))) for key in "abcda"]
    assert {image.size for image in images} == {image_size(scale)}
    pixels = [image.tobytes() for image in images]
    assert len(set(pixels)) == 4
    assert pixels[0] == pixels[4]


async def test_a_port_in_use_is_named():
    maker = ImageMaker(32, 32)
    async with serve_images(maker) as url:
        with pytest.raises(BenchError, match=f"cannot serve images on port {url.split(':')[2]}"):
            async with serve_images(maker, url):
                pass
