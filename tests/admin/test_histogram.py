from prometheus_client import Histogram as LibraryHistogram

from router.admin.metrics import _histograms
from router.histogram import Histogram
from router.routing.stats import DELAY_BUCKETS_S, WAIT_BUCKETS_S


def test_a_histogram_has_the_series_that_the_library_would_give():
    for bounds in (DELAY_BUCKETS_S, WAIT_BUCKETS_S):
        own = Histogram(bounds)
        its = LibraryHistogram("warmroute_x", "Text.", ["kind"], buckets=bounds, registry=None)
        for value in (0, 1000, *bounds, *(1.01 * bound for bound in bounds[::2])):
            own.observe(value)
            its.labels("text").observe(value)
        (expected,) = its.collect()
        expected.samples = [one for one in expected.samples if not one.name.endswith("_created")]
        assert _histograms("x", "Text.", [({"kind": "text"}, own)]) == expected
