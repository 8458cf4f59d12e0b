"""Where each source stands, and so where the watermark does."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from meterbook import Refused
from meterbook.catalog.model import SourceRule
from meterbook.events.sources import ProducersWord, Source
from meterbook.events.topics import Origin, Partition
from scenario import catalog, time, totals, use


def position(shop):
    return shop.sources.list().sources[0].position


def test_a_heartbeat_may_be_just_five_minutes_fast(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-10T00:05"))
    assert position(lite) == time("03-10")
    with pytest.raises(Refused, match="future"):
        lite.sources.heartbeat("s", time("03-10T00:05:00.000001"))


def test_an_old_delivery_does_not_bring_back_a_retired_source(lite):
    lite.send(use(1, "03-10"), source="s")
    lite.sources.retire("s", "switched off")
    lite.send(use(1, "03-10"), source="s")
    assert lite.sources.list().sources[0].retired


def test_an_idle_source_gets_nowhere_before_it_has_been_silent_for_that_long():
    source = Source("s", time("03-10"), rule=SourceRule(idle_after=timedelta(days=1)))
    assert source.position(time("03-10T23:59:59.999999")) is None
    assert source.position(time("03-11")) == time("03-10")
    assert source.idle_through(time("03-05")) == time("03-11")
    assert source.idle_through(time("03-20")) == time("03-21")


def test_a_source_goes_no_further_than_its_slowest_producer(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("slow"))
    lite.sources.heartbeat("s", time("03-11"), ProducersWord("fast"))
    assert position(lite) == time("03-02")
    lite.at("03-20").sources.heartbeat("s", time("03-20"), ProducersWord("slow"))
    assert position(lite) == time("03-10")  # a fast clock was believed only up to the present


def test_a_producer_is_listed_while_it_runs_or_events_of_its_are_missing(lite):
    lite.at("03-10").sources.heartbeat("other", word=ProducersWord("running"))
    lite.sources.heartbeat("s", word=ProducersWord("done", last=True))
    lite.sources.heartbeat("s", word=ProducersWord("lossy", sent=3, last=True))
    assert [(producer.id, producer.missing) for producer in lite.sources.producers("s")] == [
        ("lossy", 3)
    ]
    lite.sources.retire("s", "its disk was lost", producer="lossy")
    assert lite.history()[-1].summary.endswith("of whose events 3 never arrived")
    assert [producer.id for producer in lite.sources.producers()] == ["running"]


def test_a_delivery_does_not_take_a_source_past_its_producers(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("slow"))
    lite.send(use(1, "03-09"), source="s")
    assert position(lite) == time("03-02")


def test_once_a_producer_is_retired_its_source_stands_where_the_others_do(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("crashed"))
    lite.sources.heartbeat("s", time("03-09"), ProducersWord("sound"))
    lite.sources.retire("s", " its disk\nwas lost ", producer="crashed")
    assert (position(lite), lite.history()[-1].reason) == (time("03-09"), "its disk was lost")


def test_a_source_that_leaves_the_catalog_keeps_what_idling_gained_and_takes_no_other_along(lite):
    lite.terms(catalog(more='[sources.mobile]\nidle_after = "1d"\n[sources.unheard]'))
    lite.send(use(1, "03-01"), source="mobile")
    lite.at("03-10").terms(catalog())
    found = [(source.name, source.position) for source in lite.at("03-20").sources.list().sources]
    assert found == [("mobile", time("03-09"))]


def test_a_topic_is_awaited_until_its_partitions_stand_for_it_and_none_idles_unread():
    idle, heard = SourceRule("partitions", timedelta(hours=1)), time("03-01")
    topic = Source("usage", heard, rule=idle, declared=True)
    assert (topic.active, replace(topic, partitioned=True).active) == (True, False)
    assert not Source("heard of only", heard).active
    one = Source("usage/0", heard, partition=Partition("usage", 0, Origin("c"), 0))
    assert one.advice is None
    one = replace(one, rule=replace(idle, position="events"))
    assert [topic.position(time("04-01")), one.position(time("04-01"))] == [None, None]


def test_a_loss_names_the_offsets():
    assert "offsets 10 to 14." in Partition("t", 0, Origin("c"), 10, lost_to=15).loss
    assert "cut short before offset 10 " in Partition("t", 0, Origin("c"), 10, lost_to=9).loss


def test_a_source_that_never_delivered_stalls_the_close_only_until_it_is_idle(shop):
    shop.terms(catalog(subscription="start = 2026-06-01", more='[sources.b]\nidle_after = "1h"'))
    shop.send(use(20, "06-10"), use(1, "07-02"), source="a")
    assert totals(shop.close()) == ["20.00"]


def test_a_backlog_is_not_idleness(shop):
    shop.terms(catalog(subscription="start = 2026-06-01", more="[sources.b]"))
    shop.send(use(20, "06-10"), use(1, "07-02"), source="a")
    assert shop.close().waiting_for == ["b"]
    shop.send(use(6, "06-11"), use(1, "07-02"), source="b")
    assert totals(shop.close()) == ["26.00"]


def test_a_producer_whose_events_are_missing_holds_its_source(lite):
    lite.terms(catalog())
    lite.at("04-02").sources.heartbeat("api", word=ProducersWord("web", sent=90, last=True))
    assert lite.close().waiting_for == ["api"]
    lite.sources.retire("api", "sent again from the logs", producer="web")
    assert totals(lite.close()) == ["0.00"]


@pytest.mark.parametrize("slip", ["apj", "API", "ap", "apii", "pai", "gate_way", "Batch"])
def test_a_near_miss_makes_no_source(lite, slip):
    lite.terms(catalog(more="[sources.api]\n[sources.gateway]"))
    lite.send(use(1, "03-10"), source="batch")
    for attempt in (
        lambda: lite.send(use(1, "03-10"), source=slip),
        lambda: lite.sources.heartbeat(slip),
        lambda: lite.keys.create("new", "ingest", slip),
    ):
        with pytest.raises(Refused, match="did you mean"):
            attempt()
    assert (len(lite.sources.list().sources), len(lite.events.list())) == (3, 1)
    lite.terms(catalog(more=f"[sources.api]\n[sources.gateway]\n[sources.{slip}]"))
    assert lite.send(use(1, "03-10"), source=slip) == {"accepted": 1}


@pytest.mark.parametrize("name", ["api2", "api-eu", "zone-b", "worker2", "us", "web"])
def test_a_sibling_of_a_source_is_no_near_miss(lite, name):
    declared = ("api", "zone-a", "worker1", "eu")
    lite.terms(catalog(more="".join(f"[sources.{one}]\n" for one in declared)))
    assert lite.send(use(1, "03-10"), source=name) == {"accepted": 1}
