"""The metrics report an outage of the database, although keys are checked in that database."""

from unittest.mock import Mock

from meterbook import Unavailable
from scenario import use


def test_a_key_that_was_scraping_is_told_of_an_outage(own_postgres_site):
    server, site = own_postgres_site
    site.send(use(1, "03-10"))
    stranger, unseen = site.with_key("mb_read_0"), site.with_key(site.key("read"))
    revoked = site.with_key(site.shop.keys.create("old", "read").key)
    assert revoked.get("/metrics").status_code == 200
    site.shop.keys.revoke("old")
    assert [client.get("/metrics").status_code for client in (revoked, site.ingest)] == [401, 403]
    assert "meterbook_database_up 1.0" in site.read.get("/metrics").text

    with server.down():
        answer = site.read.get("/metrics")
        assert answer.status_code == 200
        assert "meterbook_database_up 0.0" in answer.text
        assert 'meterbook_events_total{outcome="accepted",source="api"} 1.0' in answer.text
        others = (stranger, unseen, revoked, site.ingest)
        assert [client.get("/metrics").status_code for client in others] == [503] * 4
        assert site.with_key(None).get("/metrics").status_code == 401
        assert site.read.get("/v1/invoices").status_code == 503

    assert "meterbook_database_up 1.0" in site.read.get("/metrics").text


def test_a_key_that_could_not_be_checked_learns_nothing_of_the_books(site, monkeypatch):
    """The database may come back between the check of the key and the reading of the gauges."""
    assert "meterbook_reviews_open" in site.read.get("/metrics").text
    monkeypatch.setattr(type(site.shop.keys), "identify", Mock(side_effect=Unavailable("down")))
    text = site.read.get("/metrics").text
    assert "meterbook_database_up 0.0" in text
    assert "meterbook_reviews_open" not in text
