from email.utils import formatdate

import pytest

from router.media.freshness import read_freshness

NOW = 1_800_000_000


def date(offset_s):
    return formatdate(NOW + offset_s, usegmt=True)


@pytest.mark.parametrize(
    ("headers", "fresh_for_s"),
    [
        ({}, 0),
        ({"last-modified": date(-(10**7)), "date": date(0)}, 0),
        ({"cache-control": "public, Max-Age=60"}, 60),
        ({"cache-control": 'max-age="60"', "vary": "Accept"}, 60),
        ({"cache-control": "max-age=60, s-maxage=10"}, 10),
        ({"cache-control": "max-age=60", "expires": date(5)}, 60),
        ({"cache-control": "max-age=60", "age": "45"}, 15),
        ({"cache-control": "max-age=60", "age": "soon"}, 0),
        ({"cache-control": "max-age=60", "date": date(-50)}, 10),
        ({"cache-control": "max-age=60, no-cache"}, 0),
        ({"cache-control": "max-age=60, max-age=70"}, 0),
        ({"cache-control": "max-age=-1", "expires": date(60)}, 0),
        ({"cache-control": 'note="a, max-age=60"'}, 0),
        ({"cache-control": "max-age=" + "9" * 500}, 2**31),
        ({"expires": date(30)}, 30),
        ({"expires": date(130), "date": date(100)}, 30),  # the host's clock is ahead
        ({"expires": "0"}, 0),
        ({"expires": f"{date(30)}, {date(-30)}"}, 0),
        ({"expires": date(30), "pragma": "no-cache"}, 0),
    ],
)
def test_lifetime(headers, fresh_for_s):
    assert max(0, read_freshness({"etag": '"a"', **headers}, NOW, 0, 0).until) == fresh_for_s


def test_time_in_transit_counts_as_age():
    assert read_freshness({"cache-control": "max-age=60", "age": "10"}, NOW, 0, 5).until == 45


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"cache-control": "max-age=60, no-store", "etag": '"a"'},
        {"cache-control": "private, max-age=60", "etag": '"a"'},
        {"cache-control": "max-age=60", "vary": "Accept, *", "etag": '"a"'},
        {"last-modified": date(0), "date": date(0)},
        {"etag": "a" * 2000},
        {"etag": '"\udcff"'},
    ],
)
def test_replies_that_are_never_reused(headers):
    assert read_freshness(headers, NOW, 0, 0) is None


def test_an_etag_is_preferred_to_a_date():
    dated = {"last-modified": date(-1), "date": date(0)}
    assert read_freshness(dated, NOW, 0, 0).conditions == {"If-Modified-Since": date(-1)}
    assert read_freshness(dated | {"etag": '"a"'}, NOW, 0, 0).conditions == {"If-None-Match": '"a"'}
