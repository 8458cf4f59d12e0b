"""A rule that names a metric, a label or a value that is never served would never fire."""

import re
from collections import defaultdict
from typing import get_args

import pytest
from prometheus_client.parser import text_string_to_metric_families

from meterbook.events import stream_progress
from meterbook.events.stream_progress import StreamProgress
from meterbook.invoicing.unbilled.entries import Reason
from meterbook.monitoring.alerts.signals import Kind
from meterbook.monitoring.leases import Leases
from meterbook.server.routine import LANES
from scenario import ROOT, use

RULES = (ROOT / "deploy/prometheus/meterbook.rules.yml").read_text()
SELECTORS = re.findall(r"\b(meterbook_\w+)(?:\{(.*?)\})?", RULES)


@pytest.fixture
def served(site):
    """The values of each label of each metric, on books that have something in every gauge."""
    site.send(use(1, "03-10"), use(1, "03-10", type="unmetered"))
    shop = site.at("04-05").shop
    leases = Leases(shop.log.database, "web-1")
    for task in (task for lane in LANES for task in lane):
        leases.succeeded(task.name, task.every, shop.now, shop.now, task(shop))
    with shop.log.database.write() as tx:
        stream_progress.save(tx, StreamProgress("archive", "brokers", "relay"))
    for path in ("/healthz", "/readyz", "/metrics"):
        site.read.get(path)
    found = {}
    for family in text_string_to_metric_families(site.read.get("/metrics").text):
        for sample in family.samples:
            labels = found.setdefault(sample.name, defaultdict(set))
            for label, value in sample.labels.items():
                labels[label].add(value)
    return found


def test_every_metric_that_a_rule_names_is_served(served):
    assert len(SELECTORS) > 20
    assert {metric for metric, _ in SELECTORS} - set(served) == set()


def test_every_label_and_value_that_a_rule_names_can_occur(served):
    possible = {"kind": get_args(Kind), "reason": get_args(Reason), "status": ("429", "503")}
    for metric, matchers in SELECTORS:
        for label, pattern in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            assert label in served[metric], (metric, label)
            start, choices = re.fullmatch(r"(?:(.*)\()?(.*?)\)?", pattern).groups("")
            values = possible.get(label, served[metric][label])
            for choice in choices.split("|"):
                assert any(re.fullmatch(start + choice, value) for value in values), (label, choice)


def test_a_summary_names_only_labels_that_its_metric_has(served):
    for rule in RULES.split("- alert: ")[1:]:
        for label in re.findall(r"\$labels\.(\w+)", rule):
            assert label in served[re.search(r"meterbook_\w+", rule)[0]], rule
