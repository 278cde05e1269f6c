import pytest

from bench.soak import MIN_EXACT, prediction_findings


@pytest.mark.parametrize(
    ("exact", "right", "failed"),
    [
        (MIN_EXACT, MIN_EXACT, []),
        (MIN_EXACT, MIN_EXACT - 1, ["Of those, wrong"]),
        (30, 30, ["Of those, exact"]),
    ],
)
def test_it_fails_on_one_wrong_exact_prediction_and_on_too_few_to_tell(exact, right, failed):
    def metric(name, basis=None):
        return right if "matched" in name else exact if basis else 2 * exact

    assert [name for name, _, is_good in prediction_findings(metric) if not is_good] == failed
