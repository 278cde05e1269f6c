"""Advice that depends on what the fleet already has."""

import pytest

from router.engines import vllm
from router.insight.curve import Curve
from router.insight.forecast import Setup
from router.insight.report import build_report
from router.insight.tally import Tally


def advice_for(reason, cache_tokens, **setup):
    """Half of all tokens were used before, a million tokens ago, and missed for that reason."""
    tally, curve = Tally(), Curve()
    sums = tally["model", ""]
    sums.prompt_tokens = curve.prompt_tokens = 2000
    sums.tokens.update({("new", ""): 1000, reason: 1000})
    curve.add(10**6, 1000, 1)
    pool = Setup("model", cache_tokens, 2, vllm.CACHE_FLAGS, **setup), curve
    return [(one.title, one.tokens) for one in build_report(tally, {}, [pool], 60).advice]


@pytest.mark.parametrize(
    ("has_pulls", "title"), [(False, "Let engines pull from each other"), (True, "Add replicas")]
)
def test_pulls_are_advised_only_where_there_are_none(has_pulls, title):
    assert advice_for(("elsewhere", ""), 10**7, has_pulls=has_pulls) == [(title, 1000)]


def test_engines_that_do_not_tell_their_size_are_advised_one():
    assert advice_for(("evicted", "1m"), None) == [("Grow the cache to 1,048,576 tokens", 900)]
