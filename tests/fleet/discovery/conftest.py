import pytest

from tests.support.waiting import eventually


@pytest.fixture
def serving():
    """`await serving(router, a, b)` returns once exactly these are its healthy backends."""

    async def wait(router, *backends):
        async def healthy():
            rows = (await router.admin("/state")).json["backends"]
            return {row["url"]: row["healthy"] for row in rows}

        await eventually(healthy, {backend.url: True for backend in backends})

    return wait
