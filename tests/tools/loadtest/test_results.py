import pytest

from router.tools.loadtest.client import Sample
from router.tools.loadtest.health import Probes
from router.tools.loadtest.plan import Plan, Rate, Target
from router.tools.loadtest.report import html_report, plot
from router.tools.loadtest.results import Record, Results, Spread, describe, spread, summarise
from router.tools.loadtest.tables import notes, tables
from router.tools.loadtest.workloads import Synthetic

PLAN = Plan(
    targets=[Target("a", "http://a")], workload=Synthetic("chat"), loads=[], api_key="sesame"
)


def served(due, ttft_s=0.5, latency_s=1.0, **fields):
    fields = {"sent": due, "prompt_tokens": 100, "output_tokens": 11, "cached_tokens": 0} | fields
    end = due + latency_s
    return Sample(due=due, first_token=due + ttft_s, last_token=end, ended=end, **fields)


def failed(due):
    return Sample(due=due, sent=due, ended=due, error="HTTP 500", detail="<oops>")


def step(*samples, target="a", rate=1, **fields):
    """Measured from 10 s to 20 s."""
    return summarise(PLAN, Record(target, "model", Rate(rate), 10, 20, list(samples), **fields))


def test_percentiles_are_by_nearest_rank():
    assert spread([None, *range(200, 0, -1)]) == Spread(mean=100.5, p50=100, p95=190, p99=198)
    assert spread([None]) is None


def test_a_late_reply_counts_in_the_times_but_not_in_the_rate():
    result = step(served(1), served(12), served(19, ttft_s=30, latency_s=31))
    assert (result.succeeded, result.requests_per_s) == (2, 1 / 10)
    assert (result.ttft_s.p50, result.ttft_s.p99) == (0.5, 30)


def test_goodput_needs_both_limits_and_an_answer():
    slow_start, slow_tokens = served(11, ttft_s=3, latency_s=3.5), served(11, latency_s=2)
    result = step(served(11), slow_start, slow_tokens, failed(11))
    assert (result.requests_per_s, result.goodput_per_s) == (3 / 10, 1 / 10)
    assert (result.within_slo, result.failed) == (1 / 4, 1)


def test_hit_rate_weighs_tokens_and_accuracy_weighs_predictions():
    result = step(
        served(11, prompt_tokens=800, cached_tokens=400, predicted_tokens=400),
        served(11, cached_tokens=None, predicted_tokens=16),
        served(11),
    )
    assert result.hit_rate == 400 / 1000
    assert (result.predictions, result.prediction_accuracy) == (2, 1 / 2)


def test_a_server_that_reports_no_cache_has_no_hit_rate():
    assert step(served(11, cached_tokens=None)).hit_rate is None


@pytest.mark.parametrize(
    ("result", "note"),
    [
        (step(failed(11), failed(12)), "a at 1 req/s: 2 x HTTP 500 (<oops>)"),
        (step(), "raise --duration"),
        (step(served(11, latency_s=8)), "raise --warmup"),
        (step(served(11, sent=11.2)), "sent late (p99 200 ms)"),
        (step(served(11), tester_cpu=0.95), "95% of a core"),
        (step(served(11), interrupted=True), "interrupted after 10.0 s"),
        (step(served(11), probes={"e": Probes(failures=3)}), "3 x failed probe of e/health"),
        (step(served(11, cached_tokens=None)), "--enable-prompt-tokens-details"),
    ],
)
def test_what_casts_doubt_on_a_step_is_said(result, note):
    (line,) = notes([result, step(served(11))])
    assert note in line


def test_a_comparison_of_a_few_requests_is_doubted():
    enough = [served(11)] * 30
    assert notes([step(*enough), step(*enough, target="b")]) == []
    (line,) = notes([step(*enough), step(*enough[1:], target="b")])
    assert "too few to compare" in line


def test_the_tables_show_a_steps_figures():
    probes = {"quick": Probes([0.001]), "slow": Probes([0.25])}
    rates, times = tables([step(served(11, cached_tokens=25), failed(11), probes=probes)])
    assert rates.rows == [["a", "1", "0.10", "0.10", "1", "1", "25.0%", "-", "250"]]
    assert times.rows == [["a", "1", *["500"] * 3, *["1000"] * 3, "50.0", "50.0"]]


def test_a_sweep_is_plotted_in_order_of_load():
    steps = [step(served(11), served(12), rate=8), step(served(11), rate=2)]
    (line,) = plot(steps).axes[0].lines
    assert line.get_xydata().tolist() == [[2, 0.1], [8, 0.2]]


def test_the_report_escapes_what_servers_say_and_leaves_out_the_key():
    page = html_report(Results(describe(PLAN), [step(failed(11), target="$a_$")]))
    assert "<svg" in page
    assert "&lt;oops&gt;" in page
    assert "sesame" not in page
