"""The alert rules under `promtool test rules`: a healthy fleet, and one fault at a time."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import program

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "charts/warmroute/files/alerts.yaml"
RULES = {
    rule["alert"].removeprefix("Warmroute"): rule
    for group in yaml.safe_load(RULES_FILE.read_text())["groups"]
    for rule in group["rules"]
}

MINUTES = 90
FLEET = {"namespace": "models", "job": "warmroute"}
REPLICA = {"instance": "10.0.0.9:9090"}
A = {"backend": "http://a:8000"}
ON_A, ON_B = 'backend="http://a:8000"', 'backend="http://b:8000"'

# A gauge's value, or a counter's growth in a minute. Trouble is just short of each threshold.
HEALTHY = {
    "up{}": 1,
    "process_cpu_seconds_total{}": 48,
    "warmroute_open_requests{}": 3,
    "warmroute_ready{}": 1,
    f'warmroute_backend_up{{{ON_A},rank="0"}}': 1,
    f'warmroute_backend_up{{{ON_B},rank="0"}}': 1,
    'warmroute_requests_total{api="chat",basis="exact"}': 1000,
    'warmroute_errors_total{reason="backend_failed"}': 50,
    'warmroute_errors_total{reason="unauthorized"}': 100,
    'warmroute_errors_total{reason="queue_full"}': 0,
    f'warmroute_replies_total{{{ON_A},outcome="ok"}}': 800,
    f'warmroute_replies_total{{{ON_A},outcome="aborted"}}': 160,
    f'warmroute_replies_total{{{ON_A},outcome="cut"}}': 40,
    "warmroute_queue_wait_seconds_count{}": 140,
    'warmroute_queue_wait_seconds_bucket{le="10.0"}': 100,
    'warmroute_discovery_errors_total{source="dns"}': 0,
    'warmroute_layouts_total{source="memo"}': 5000,
    'warmroute_layouts_total{source="rendered"}': 400,
    'warmroute_layouts_total{source="failed"}': 400,
    'warmroute_render_fallbacks_total{reason="rejected"}': 200,
    'warmroute_render_fallbacks_total{reason="timeout"}': 200,
    'warmroute_background_renders_total{outcome="done"}': 190,
    'warmroute_background_renders_total{outcome="shed"}': 10,
    f'warmroute_events_live{{{ON_A},rank="0"}}': 1,
    f'warmroute_event_batches_total{{{ON_A},rank="0"}}': 500,
    f'warmroute_event_batches_lost_total{{{ON_A},rank="0"}}': 0,
    f'warmroute_event_lag_seconds{{{ON_A},rank="0"}}': 1.9,
    f"warmroute_prompt_tokens_total{{{ON_A}}}": 100_000,
    f"warmroute_best_cached_tokens_total{{{ON_A}}}": 80_000,
    f"warmroute_predicted_cached_tokens_total{{{ON_A}}}": 61_000,
    f"warmroute_verified_prompt_tokens_total{{{ON_A}}}": 1100,
    f'warmroute_predictions_checked_total{{{ON_A},basis="exact"}}': 100,
    f'warmroute_prediction_mismatches_total{{{ON_A},cause="evicted"}}': 30,
    f'warmroute_prediction_mismatches_total{{{ON_A},cause="phantom"}}': 9,
    'warmroute_stages_total{stage="encode",outcome="skipped"}': 1000,
    'warmroute_stages_total{stage="encode",outcome="done"}': 100,
    'warmroute_stages_total{stage="encode",outcome="failed"}': 10,
}

# What changes, by a part of the series' name, and the alert that then fires with its labels.
# None makes a series vanish.
FAULTS = [
    ({"ready": 0}, "NoBackend", REPLICA),
    ({"backend_failed": 65}, "RequestsFailing", {}),
    ({"up{}": 0, "warmroute_": None}, "ReplicaDown", REPLICA),
    ({"cpu": 53}, "ReplicaSaturated", REPLICA),
    ({f"backend_up{{{ON_A}": 0}, "BackendDown", A),
    ({"cut": 55}, "BackendFailing", A),
    ({"queue_full": 1}, "Overloaded", {"reason": "queue_full"}),
    ({"wait_seconds_count": 160}, "QueueSlow", {}),
    ({"dns": 7}, "DiscoveryFailing", {"source": "dns"}),
    ({"timeout": 260}, "RenderFailing", {}),
    ({"shed": 90}, "RenderFailing", {}),
    ({"events_live": 0}, "EventsMissing", A),
    ({"batches_lost": 1}, "EventsLost", A),
    ({"lag": 2.1}, "EventsLate", A),
    ({"phantom": 11}, "PredictionsWrong", A),
    ({'outcome="failed"': 12}, "StageFailing", {"stage": "encode"}),
    ({"predicted_cached": 59_000}, "HitsGivenUp", {}),
    ({"verified": 900}, "Unverified", {}),
]
HARMLESS = {
    "a healthy fleet": {},
    "no traffic": {"_total": 0, "wait_seconds": 0},
    "an encoder, which has no events": {"events_live": 0, "tokens_total": 0},
    "an idle engine whose last batch was late": {"lag": 9, "batches_total": 0},
    "a replica that was scaled away": {"{": None},
}


def series(changes, lasting=MINUTES, labels=FLEET):
    """The changes begin after ten minutes."""
    assert all(any(part in name for name in HEALTHY) for part in changes)
    own = ",".join(f'{label}="{value}"' for label, value in (labels | REPLICA).items())
    for name, usual in HEALTHY.items():
        changed = next((value for part, value in changes.items() if part in name), usual)
        is_counter, total, values = re.search("_(total|count|bucket){", name), 0, []
        for minute in range(MINUTES + 1):
            value = changed if 10 <= minute < 10 + lasting else usual
            total += value or 0
            values.append("stale" if value is None else str(total if is_counter else value))
        yield {"series": name.replace("{", f"{{{own},", 1), "values": " ".join(values)}


def expectation(name, labels):
    rule = RULES[name]
    annotations = {
        key: re.sub(r"{{ \$labels\.(\w+) }}", lambda label: labels[label[1]], text)
        for key, text in rule["annotations"].items()
    }
    return {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}


def promtool(folder, inputs, firing, minutes=MINUTES):
    """Requires exactly these alerts at the end, and if there are none, none at any time."""
    end = f"{minutes}m"
    case = {"interval": "1m", "input_series": list(inputs)}
    case["alert_rule_test"] = [
        {
            "eval_time": end,
            "alertname": rule["alert"],
            "exp_alerts": [expectation(name, labels) for one, labels in firing if one == name],
        }
        for name, rule in RULES.items()
    ]
    if not firing:
        ever = f'count_over_time(ALERTS{{alertstate="firing"}}[{end}])'
        case["promql_expr_test"] = [{"expr": ever, "eval_time": end, "exp_samples": []}]
    file = folder / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    done = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize(("changes", "alert", "labels"), FAULTS, ids=[one[1] for one in FAULTS])
def test_a_lasting_fault_fires_its_alert_alone_and_a_brief_one_none(
    tmp_path, changes, alert, labels
):
    wait = RULES[alert]["for"]
    minutes = 30 + int(wait[:-1]) * {"m": 1, "h": 60}[wait[-1]]
    promtool(tmp_path, series(changes), [(alert, FLEET | labels)], minutes)
    promtool(tmp_path, series(changes, lasting=2), [], 30)


@pytest.mark.parametrize("changes", HARMLESS.values(), ids=HARMLESS)
def test_nothing_fires_for(tmp_path, changes):
    promtool(tmp_path, series(changes), [])


def test_another_fleet_hides_nothing_and_a_namespace_is_optional(tmp_path):
    bare = {"job": "warmroute"}
    firing = [("NoBackend", bare | REPLICA)]
    firing += [("BackendDown", bare | {"backend": f"http://{host}:8000"}) for host in "ab"]
    promtool(tmp_path, [*series({}), *series({"backend_up": 0, "ready": 0}, labels=bare)], firing)


def test_other_programs_fire_nothing(tmp_path):
    engine = '{job="vllm",instance="a:8000"}'
    inputs = {
        f"up{engine}": f"0x{MINUTES}",
        f"process_cpu_seconds_total{engine}": f"0+60x{MINUTES}",
    }
    others = [{"series": name, "values": values} for name, values in inputs.items()]
    promtool(tmp_path, [*series({}), *others], [])


@pytest.mark.parametrize(
    ("ending", "fires"), [("0x80", True), ("0x5 1x75", False), ("stale", False)]
)
def test_an_engine_fires_if_it_dies_but_not_if_it_restarts_or_is_removed(tmp_path, ending, fires):
    labels = '{job="vllm",instance="a:8000"}'
    inputs = [
        {"series": f"up{labels}", "values": f"1x10 {ending}"},
        {"series": f"vllm:num_requests_running{labels}", "values": "2x10 stale"},
    ]
    promtool(tmp_path, inputs, [("EngineDown", {"job": "vllm", "instance": "a:8000"})] * fires)


def test_every_alert_has_a_test_a_runbook_and_a_row_in_the_manual():
    assert {alert for _, alert, _ in FAULTS} | {"EngineDown"} == RULES.keys()
    assert all(rule["annotations"]["runbook"] for rule in RULES.values())
    manual = (ROOT / "docs/deploy.md").read_text()
    assert set(re.findall(r"^\| `Warmroute(\w+)` \| (\w+) \| (\w+) \|", manual, re.M)) == {
        (name, rule["labels"]["severity"], rule["for"]) for name, rule in RULES.items()
    }


async def test_the_rules_name_only_series_that_a_router_has(start_backend, start_router):
    """The series above are made up, and could share a misspelling with a rule."""
    samples = await (await start_router(await start_backend())).samples()
    for rule in RULES.values():
        for name, matchers in re.findall(r"((?:warmroute|process)_\w+)({.*?})?", rule["expr"]):
            own = [sample.labels for sample in samples if sample.name == name]
            assert own, name
            for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
                assert set(values.split("|")) <= {labels[label] for labels in own}, name
