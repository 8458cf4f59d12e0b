"""Prometheus's own tool plays each trouble through the rules that we ship."""

import json
import re
import shutil
import subprocess

import pytest

from scenario import ROOT

RULES = ROOT / "deploy/prometheus/meterbook.rules.yml"
DAY = 24 * 60

# Series have a value for each minute. "5+2x3" is 5, 7, 9, 11.
HEALTHY = {
    "up{}": "1+0x{end}",
    "meterbook_database_up{}": "1+0x{end}",
    'meterbook_request_seconds_count{route="POST /v1/events",status="200"}': "0+60x{end}",
    'meterbook_request_seconds_count{route="GET /healthz",status="200"}': "0+6000x{end}",
    'meterbook_events_total{source="api",outcome="accepted"}': "0+60x{end}",
    'meterbook_events_total{source="api",outcome="rejected"}': "0+0x{end}",
    'meterbook_task_last_success_timestamp_seconds{task="close"}': "0+60x{end}",
    'meterbook_task_last_success_timestamp_seconds{task="alerts"}': "0+60x{end}",
    'meterbook_task_last_success_timestamp_seconds{task="reconcile"}': "0+60x{end}",
    'meterbook_task_failures{task="close"}': "0+0x{end}",
    'meterbook_source_lag_seconds{source="api"}': "60+0x{end}",
    "meterbook_stream_lag_messages{}": "500+0x{end}",
    "meterbook_stream_checkpoint_age_seconds{}": "30+0x{end}",
    "meterbook_stream_seen_age_seconds{}": "5+0x{end}",
    "meterbook_blocked_periods{}": "0+0x{end}",
    "meterbook_reviews_open{}": "0+0x{end}",
    'meterbook_notices{state="failed"}': "0+0x{end}",
    'meterbook_notices{state="waiting"}': "3+0x{end}",
    'meterbook_unbilled_events{reason="pending"}': "0+60x{end}",
}
REQUESTS = 'meterbook_request_seconds_count{route="%s",status="%d"}'
REJECTED = 'meterbook_events_total{source="%s",outcome="rejected"}'
SUCCESS = 'meterbook_task_last_success_timestamp_seconds{task="%s"}'
OPEN = 'meterbook_alerts_open{kind="%s"}'

# One series that differs from health, and all the alerts that then fire at each of some minutes.
# There are two servers, so an alert about a server comes twice, and one about the books once.
CASES = [
    ("up{}", "1+0x{end}", {3 * DAY: ""}),
    ("up{}", "0+0x9 1", {4: "", 5: "Down Down", 10: ""}),
    ("up{}", None, {4: "", 5: "Down"}),
    ("meterbook_database_up{}", "0+0x9 1", {1: "", 2: "DatabaseDown", 10: ""}),
    (REQUESTS % ("POST /v1/events", 503), "0+6x20", {9: "", 15: "RequestsFailing RequestsFailing"}),
    (REQUESTS % ("POST /v1/events", 429), "0+6x20", {15: "RequestsFailing RequestsFailing"}),
    (REQUESTS % ("POST /v1/events", 503), "0+2x20", {15: ""}),
    (REQUESTS % ("POST /v1/events", 401), "0+60x20", {15: ""}),
    (REQUESTS % ("GET /readyz", 503), "0+60x20", {15: ""}),
    (REJECTED % "api", "0+6x20", {14: "EventsRejected", 20: "EventsRejected ManyEventsRejected"}),
    (REJECTED % "api", "0+0x89 1+0x70", {89: "", 110: "EventsRejected", 155: ""}),
    (REJECTED % "nightly", "_x10 5+0x70", {9: "", 30: "EventsRejected", 75: ""}),
    (OPEN % "damaged", "1", {0: "BooksInDoubt"}),
    (OPEN % "stalled", "1", {0: "CloseStalled"}),
    (OPEN % "a_new_kind", "1", {0: "NeedsAttention"}),
    (SUCCESS % "close", "0+0x{end}", {180: "", 190: "RoutineStopped"}),
    (SUCCESS % "alerts", "0+0x{end}", {180: "", 190: "RoutineStopped"}),
    (SUCCESS % "close", None, {179: "", 180: "RoutineNeverRan"}),
    (SUCCESS % "reconcile", "0+0x{end}", {2 * DAY: "", 2 * DAY + 20: "NotReconciled"}),
    ("meterbook_stream_checkpoint_age_seconds{}", "0+60x20", {15: "", 16: "StreamStopped"}),
    ("meterbook_stream_seen_age_seconds{}", "0+60x20", {15: "", 16: "StreamStopped"}),
    ("meterbook_stream_lag_messages{}", "0+99x600", {30: "", 70: "StreamBehind"}),
    ("meterbook_stream_lag_messages{}", "0+99x600", {600: "StreamBehind"}),
    ("meterbook_stream_lag_messages{}", "0+0x59 9000+0x60", {85: "", 100: "", 120: ""}),
    ('meterbook_source_lag_seconds{source="api"}', "0+60x400", {370: "", 380: "SourceBehind"}),
    ('meterbook_events_set_aside{outcome="rejected"}', "1+0x70", {59: "", 60: "EventsSetAside"}),
    ("meterbook_blocked_periods{}", "1+0x20", {14: "", 15: "CloseBlocked"}),
    ("meterbook_reviews_open{}", "1+0x{end}", {DAY - 1: "", DAY: "ReviewsWaiting"}),
    ('meterbook_task_failures{task="close"}', "1+0x20", {14: "", 15: "TaskFailing"}),
    ('meterbook_notices{state="failed"}', "0 1", {0: "", 1: "NoticesFailed"}),
    (
        'meterbook_unbilled_events{reason="unpriced"}',
        f"_x10 7+0x{DAY + 89} 8+0x60",
        {39: "", 40: "UsageUnbilled", DAY + 90: "", DAY + 140: "UsageUnbilled"},
    ),
]


def passes(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_takes_the_configuration_and_its_rules(program, tmp_path):
    shutil.copytree(RULES.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "meterbook.key").write_text("mb_read_0")
    passes(program("promtool"), "check", "rules", RULES)
    passes(program("promtool"), "check", "config", tmp_path / "prometheus.yml")


@pytest.mark.parametrize(("series", "values", "firing"), CASES)
def test_a_trouble_fires_its_own_alert_and_no_other(program, tmp_path, series, values, firing):
    inputs = [
        {
            "series": name.replace("{", f'{{job="meterbook",instance="{server}",'),
            "values": its_values.format(end=max(firing)),
        }
        for name, its_values in (HEALTHY | {series: values}).items()
        for server in ("web-1", "web-2")
        if its_values
    ]
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [
                {"labels": f'{{alertname="Meterbook{name}"}}', "value": names.split().count(name)}
                for name in set(names.split())
            ],
        }
        for minute, names in firing.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (file := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    passes(program("promtool"), "test", "rules", file)


def test_every_rule_has_a_case_that_fires_it():
    fired = {name for *_, firing in CASES for names in firing.values() for name in names.split()}
    assert fired == set(re.findall(r"alert: Meterbook(\w+)", RULES.read_text()))
