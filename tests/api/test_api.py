import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from meterbook import Refused
from meterbook.api import app
from meterbook.monitoring.leases import Leases
from meterbook.server.routine import LANES
from meterbook.storage import schema
from scenario import catalog, lines, use
from served import Process

PLANS = """
    [plans.small]
    currency = "USD"
    fee = 31
    [plans.large]
    currency = "USD"
    fee = 310
"""


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def every(client, path, **params):
    found, page = [], {"next": None}
    while page := ok(client.get(path, params=params)):
        found += page["data"]
        if not page["next"]:
            break
        params["after"] = page["next"]
    return found


def test_an_app_signs_up_upgrades_and_cancels_and_every_call_is_retried(any_site):
    site, who = any_site, {"customer": "org/7 é"}
    site.shop.terms(catalog(more=PLANS))

    def twice(day, path, **said):
        first = ok(site.at(day).admin.post(path, json=said))
        again = ok(site.at(f"{day}T00:00:05").admin.post(path, json=said))
        assert (bool(first["changes"]), again["changes"]) == (True, [])
        return again

    twice("03-20", "/v1/customers", id="org/7 é", name="Seven", metadata={"tier": "1.10"})
    twice("03-21", "/v1/subscriptions", **who, plan="small")
    now = twice("03-25", "/v1/subscriptions/change", **who, plan="large")
    assert [subscription["plan"] for subscription in now["subscriptions"]] == ["large"]
    assert ok(site.read.get("/v1/usage", params=who))["data"][0]["spend"] == "74.00"
    twice("03-27", "/v1/subscriptions/end", **who)
    ok(site.admin.patch("/v1/customers/org%2F7%20%C3%A9", json={"tax": "10%"}))
    assert ok(site.read.get("/v1/customers/org%2F7%20%C3%A9"))["metadata"] == {"tier": "1.10"}
    (preview,) = ok(site.read.get("/v1/previews", params=who))["data"]
    assert (preview["number"], preview["total"]) == (None, "26.40")
    invoice = site.shop.close_on("03-28").issued[0]
    assert lines(invoice) == [("fee", "4.00"), ("fee", "20.00"), ("tax", "2.40")]
    assert {
        decision.actor for decision in site.shop.history() if "subscription" in decision.kind
    } == {"admin"}


def test_an_idempotency_key_stops_a_late_retry_from_undoing_what_came_after(any_site):
    site = any_site
    site.shop.terms(catalog(more=PLANS))
    client = site.admin

    def change(key, plan):
        said = {"customer": "acme", "plan": plan}
        return client.post("/v1/subscriptions/change", json=said, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(4) as pool:
        answers = [ok(one) for one in pool.map(change, ["k1"] * 4, ["small"] * 4)]
    assert answers[0]["changes"]
    assert answers == [answers[0]] * 4
    site.at("03-21")
    ok(change("k2", "large"))
    site.at("03-22")
    assert ok(change("k1", "small"))["subscriptions"][0]["plan"] == "large"
    assert "a different request" in change("k1", "basic").json()["detail"]


def test_a_month_through_the_api(site):
    site.send(use(100, "03-10", "first"))
    ok(site.at("04-02").ingest.post("/v1/heartbeats"))
    assert ok(site.read.get("/v1/status"))["ready"] == 1
    (invoice,) = ok(site.approve.post("/v1/close"))["issued"]
    assert (invoice["total"], ok(site.read.get("/v1/invoices/INV-000001"))) == ("100.00", invoice)
    site.send(use(50, "03-30"))
    ok(site.approve.post("/v1/close"))
    assert [(one["id"], one["amount"]) for one in every(site.read, "/v1/reviews")] == [(1, "50.00")]
    assert [one["reason"] for one in every(site.read, "/v1/unbilled")] == ["held"]
    ok(site.approve.post("/v1/reviews/approve", json={"ids": [1], "reason": "confirmed"}))
    last = every(site.read, "/v1/history", limit=2)[-1]
    assert (last["kind"], last["actor"]) == ("review.approve", "approve")
    story = ok(site.read.get("/v1/invoices/INV-000001/explanation?line=1"))["lines"][0]
    assert [event["id"] for event in story["events"]] == ["first"]
    assert ok(site.read.get("/v1/invoices/INV-000001/verification"))["mismatches"] == []
    assert ok(site.read.get("/v1/lateness"))["max_seconds"] == "864000"
    run = ok(site.approve.post("/v1/reconciliations"))
    assert (run["diffs"], every(site.read, "/v1/reconciliations")) == ([], [run])
    assert ok(site.read.get("/v1/revenue"))[0]["accrued"] == "50.00"


def test_pages_give_everything_once(any_site):
    site, names = any_site, ["a", "B", "c/", "Ä", "acme", "é", "z"]
    site.shop.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01'))
    site.send(*(use(1, "03-10", customer=name) for name in names), *[{}] * 5)
    for path in ("usage", "subscriptions", "previews", "events"):
        listed = every(site.read, f"/v1/{path}", limit=2)
        assert sorted(one["customer"] for one in listed) == sorted(names)
    site.shop.close_on("04-02")
    assert sorted(one["id"] for one in every(site.read, "/v1/customers", limit=3)) == sorted(names)
    numbers = [one["number"] for one in every(site.read, "/v1/invoices", limit=1)]
    assert numbers == [f"INV-00000{n}" for n in range(1, 8)]
    rejected = every(site.read, "/v1/events/rejected", limit=2)
    assert [reject["row"] for reject in rejected] == [8, 9, 10, 11, 12]


def test_mistakes_are_problem_details_that_name_the_cause(site):
    site.send(use(1, "03-10"))
    backdated = {"customer": "acme", "discount": "10%", "at": "2026-03-05"}
    for answer, status, words in [
        (site.read.get("/v1/invoices?custmer=acme"), 400, "did you mean 'customer'"),
        (site.read.get("/v1/events?customer="), 400, "one value"),
        (site.read.get("/v1/invoices?customer=%00"), 400, "NUL"),
        (site.read.get("/v1/invoices?limit=0"), 400, "limit"),
        (site.read.get("/v1/customers/acne"), 404, "did you mean 'acme'"),
        (site.read.get("/v1/nothing"), 404, "Not Found"),
        (site.admin.post("/v1/customers", json={"id": "x", "nmae": "X"}), 400, "nmae"),
        (site.admin.post("/v1/customers", json={"id": "x", "tax": 0.1}), 400, "tax"),
        (site.admin.post("/v1/customers", json={"id": "x", "tax": "8"}), 422, "percent sign"),
        (site.admin.post("/v1/subscriptions/change", json=backdated), 409, "already passed"),
        (site.approve.post("/v1/close", json={"through": "2027-01-01"}), 422, "in the future"),
    ]:
        assert answer.headers["content-type"] == "application/problem+json"
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text


def test_a_remedy_names_the_field_over_http_and_the_option_on_the_command_line(site):
    site.send(use(1, "03-10"))
    backdated = {"customer": "acme", "discount": "10%", "at": "2026-03-05"}
    timeless = {"reason": "x", "events": [{"customer": "acme", "type": "use", "id": "a"}]}
    for answer, words in [
        (site.admin.post("/v1/subscriptions/change", json=backdated), "it with `retroactive`, or"),
        (site.admin.post("/v1/close", json={"force": True}), "`force` needs `through`, to say"),
        (site.admin.post("/v1/close", json={"through": "2026-03-19"}), "`force` and `reason`"),
        (site.admin.post("/v1/events/corrections", json=timeless), "there is no occurred_at"),
        (site.read.get("/v1/usage?to=2026-03-19"), "`to` needs `from`"),
    ]:
        assert (words in answer.json()["detail"], "--" in answer.text) == (True, False), answer.text
    with pytest.raises(Refused, match=r"close without them: --force --reason TEXT$"):
        site.shop.close("2026-03-19")


def test_a_correction_keeps_every_digit_and_is_billed(any_site):
    site, exact = any_site, "1234567890123456.25"  # the nearest float ends in .2
    site.send(use(100, "03-10", "first"), use(7, "03-10", "second"))
    said = {"reason": "the meter slipped", "events": [use("EXACT", "03-10", "first")]}

    def correct(**more):
        body = json.dumps(said | more).replace('"EXACT"', exact)
        return ok(site.admin.post("/v1/events/corrections", content=body))

    assert correct(dry_run=True)["corrected"] == 1
    assert ok(site.read.get("/v1/usage"))["data"][0]["spend"] == "107.00"
    assert (correct()["corrected"], correct()["duplicate"]) == (1, 1)
    assert ok(site.read.get("/v1/usage"))["data"][0]["spend"] == "1234567890123463.25"
    last = every(site.read, "/v1/history")[-1]
    assert (last["actor"], last["reason"]) == ("admin", "the meter slipped")


def test_a_late_retry_of_a_correction_does_not_undo_the_next(any_site):
    site = any_site
    site.send(use(1, "03-10", "first"))

    def correct(key, units, **more):
        said = {"reason": "mended", "events": [use(units, "03-10", "first")], **more}
        headers = {"Idempotency-Key": key}
        return site.admin.post("/v1/events/corrections", json=said, headers=headers)

    ok(correct("k1", 2, dry_run=True))
    first = ok(correct("k1", 2))
    ok(correct("k2", 3))
    assert ok(correct("k1", 2)) == first
    assert "a different request" in correct("k1", 4).json()["detail"]
    assert ok(site.read.get("/v1/usage"))["data"][0]["spend"] == "3.00"


def test_an_ingest_key_cannot_correct_an_event(site):
    site.send(use(100, "03-10", "first"))
    changed = use(1, "03-10", "first")
    said = {"reason": "mine", "events": [changed]}
    assert site.ingest.post("/v1/events/corrections", json=said).status_code == 403
    assert site.send(changed) == {"conflict": 1}
    assert ok(site.read.get("/v1/usage"))["data"][0]["spend"] == "100.00"


def test_a_period_is_repriced_at_the_amount_that_was_shown(site):
    site.send(use(100, "03-10"))
    site.shop.close_on("04-02")
    site.at("04-02").shop.terms(catalog("price = 2"), retroactive=True)
    path, said = "/v1/invoices/INV-000001/reprice", {"confirm": True, "reason": "amended"}
    shown = ok(site.approve.get(path))
    assert (shown["billed"], shown["due"], shown["confirmed"]) == ("100.00", "100.00", False)
    site.shop.terms(catalog("price = 3"), retroactive=True)
    assert "100.00 was shown" in site.approve.post(path, json=said).json()["detail"]
    assert ok(site.approve.post(path, json={}))["due"] == "200.00"
    assert site.approve.post(path, json={"confirm": True}).status_code == 422
    once = {"Idempotency-Key": "k1"}
    confirmed = ok(site.approve.post(path, json=said, headers=once))
    assert (confirmed["confirmed"], confirmed["due"]) == (True, "200.00")
    site.shop.terms(catalog("price = 4"), retroactive=True)
    assert ok(site.approve.post(path, json=said, headers=once)) == confirmed
    assert str(site.shop.invoice_on("05-02").total) == "200.00"


def test_the_journal_is_paged_and_a_month_is_locked(any_site):
    site = any_site
    site.send(use(100, "03-10"))
    said = {"month": "2026-03", "reason": "reported"}
    early = site.at("04-02").admin.post("/v1/ledger/locks", json=said)
    assert (early.status_code, every(site.read, "/v1/ledger/locks")) == (422, [])
    site.shop.close_on("04-02")
    entries = every(site.read, "/v1/ledger/journal", limit=1)
    assert [(entry["account"], entry["amount"]) for entry in entries] == [
        ("receivable", "100.00"),
        ("revenue", "-100.00"),
    ]
    assert every(site.read, "/v1/ledger/journal", to="2026-04-01") == []
    locked = ok(site.admin.post("/v1/ledger/locks", json=said))
    assert every(site.read, "/v1/ledger/locks") == [locked] == [{"locked_through": "2026-03"}]
    assert ok(site.read.get("/v1/revenue"))[0]["locked"]


def test_a_key_is_made_used_and_revoked(any_site):
    site, said = any_site, {"name": "eu/gateway", "scope": "ingest", "source": "api"}
    made = ok(site.admin.post("/v1/keys", json=said))
    sender = site.with_key(made["key"])
    assert ok(sender.post("/v1/events", json=use(1, "03-10")))["accepted"] == 1
    assert "is taken" in site.admin.post("/v1/keys", json=said).json()["detail"]
    assert site.admin.post("/v1/keys", json={"name": "x", "scope": "root"}).status_code == 422
    revoked = ok(site.admin.post("/v1/keys/eu%2Fgateway/revoke"))
    assert every(site.admin, "/v1/keys", limit=1)[-1] == revoked
    assert sender.post("/v1/events", json=use(1, "03-10")).status_code == 401


def test_a_webhook_is_added_rotated_retried_and_removed(any_site):
    site, said = any_site, {"url": "http://127.0.0.1/hooks", "topics": ["invoice.issued"]}
    made = ok(site.admin.post("/v1/webhooks", json=said))
    assert ok(site.admin.post("/v1/webhooks/1/rotate"))["secret"] != made["secret"]
    site.send(use(100, "03-10"))
    site.shop.close_on("04-02")
    site.shop.close_on("05-02")
    (endpoint,) = every(site.admin, "/v1/webhooks")
    assert (endpoint["topics"], endpoint["waiting"]) == (["invoice.issued"], 2)
    notices = every(site.admin, "/v1/webhooks/1/notices", limit=1)
    assert [notice["at"][:10] for notice in notices] == ["2026-05-02", "2026-04-02"]
    assert ok(site.admin.post("/v1/webhooks/1/retry")) == {"notices": 2}
    assert site.admin.post("/v1/webhooks/1/remove").status_code == 204
    assert site.admin.get("/v1/webhooks/1/notices").status_code == 404


def test_a_secret_is_shown_once_and_is_neither_logged_nor_kept_as_an_answer(lite, tmp_path):
    with Process(lite, tmp_path, "--no-scheduler") as server:
        admin = server.site.admin

        def post(path, **said):
            return ok(admin.post(path, json=said, headers={"Idempotency-Key": path}))

        secrets = [
            post("/v1/keys", name="support", scope="read")["key"],
            post("/v1/webhooks", url="http://127.0.0.1/hooks")["secret"],
            post("/v1/webhooks/1/rotate", now=True)["secret"],
        ]
        later = "".join(admin.get(f"/v1/{path}").text for path in ("keys", "webhooks", "history"))
        assert "POST /v1/keys" in server.log
        assert [secret for secret in secrets if secret in later + server.log] == []
    with lite.log.database.read() as tx:
        assert tx.execute(schema.requests.select()).all() == []


# What each scope may call, written out apart from the routes' own marks.
OPEN = {"GET /healthz", "GET /readyz", "GET /openapi.json"}
FOR_INGEST = r"POST (/v1/events|/v1/heartbeats|/v1/traces|/compat/.*|/v[12]/billing/meter_event.*)"
FOR_READ = r"GET (?!/v1/(keys|webhooks)).*"
FOR_APPROVE = (
    rf"{FOR_READ}|POST /v1/(close|reconciliations|charges|credits"
    r"|(reviews|backfills|portal-links|one-offs|prepaid|invoices|sync|payments).*)"
)


def test_every_route_with_no_key_and_with_each_scope(site):
    routes = [
        (method, re.sub(r"\{.*?\}", "1", route.path))
        for route in app.build(site.service).routes
        for method in route.methods - {"OPTIONS"}
    ]
    assert len(routes) > 50
    assert {("GET", "/v1/keys"), ("GET", "/v1/webhooks"), ("POST", "/v1/events/corrections")} < {
        *routes
    }
    strangers = [site.with_key(None), site.with_key("mb_admin_" + "0" * 64)]
    allowed = {"ingest": FOR_INGEST, "read": FOR_READ, "approve": FOR_APPROVE, "admin": ".*"}
    for method, path in routes:
        if (name := f"{method} {path}") in OPEN:
            assert strangers[0].request(method, path).status_code == 200
            continue
        for client in strangers:
            assert client.request(method, path, json={}).status_code == 401, name
        if name == "POST /webhooks/stripe":  # only Stripe's signature opens it
            assert site.admin.post(path, json={}).status_code == 401
            continue
        for scope, pattern in allowed.items():
            status = getattr(site, scope).request(method, path, json={}).status_code
            assert (status not in (401, 403)) == bool(re.fullmatch(pattern, name)), (scope, name)
            assert status < 500, name


def test_only_a_keys_hash_is_stored(cli):
    made = cli.json("keys create gateway --scope ingest")
    assert made["source"] == "gateway"
    assert "is taken" in cli("keys create gateway --scope read", 2).stderr
    assert "is not a scope" in cli("keys create other --scope root", 2).stderr
    cli("keys revoke gateway")
    assert cli.json("keys list")[0]["revoked_at"]
    stored = b"".join(path.read_bytes() for path in Path().glob("meterbook.db*"))
    assert (b"gateway" in stored, made["key"][-64:].encode() in stored) == (True, False)


def test_metrics(site):
    event = use(100, "03-19T23:59:30")
    site.send(event, event, {})
    site.shop.close_on("04-02")
    site.at("04-02").send(use(50, "03-30"))
    site.shop.close()
    (task,) = (one for lane in LANES for one in lane if one.name == "unbilled")
    now = site.at("04-02T00:01").shop.now
    Leases(site.shop.log.database, "one").succeeded(
        task.name, task.every, now, now, task(site.shop)
    )
    found = {
        (sample.name.removeprefix("meterbook_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(site.read.get("/metrics").text)
        for sample in family.samples
    }
    expected = {
        ("events_total", "accepted", "api"): 2,
        ("events_total", "duplicate", "api"): 1,
        ("events_total", "rejected", "api"): 1,
        ("lateness_seconds_bucket", "10.0", "api"): 0,
        ("lateness_seconds_bucket", "60.0", "api"): 1,
        ("lateness_seconds_count", "api"): 2,
        ("lateness_seconds_sum", "api"): 30 + 3 * 86_400,
        ("watermark_lag_seconds",): 60,
        ("held_minor_units", "USD"): 5_000,
        ("unbilled_minor_units", "USD", "held"): 5_000,
        ("database_up",): 1,
    }
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize("shop", ["postgresql"], indirect=True)  # the stricter of the two
@pytest.mark.parametrize("phases", ["fuzzing", "coverage"])
@pytest.mark.long
def test_schemathesis_finds_no_5xx_and_no_answer_that_breaks_the_schema(shop, tmp_path, phases):
    shop.terms(catalog())
    shop.send(use(100, "03-10"), {**use(1, "03-10", "")}, source="api")
    shop.close_on("04-02")
    shop.send(use(50, "03-10", "late"), use(51, "03-10", "late"))
    shop.close()
    with Process(shop, tmp_path, "--no-scheduler") as server:
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            *(f"{server.site.url}/openapi.json", "--seed=1", "--no-color", "--no-shrink"),
            f"--header=Authorization: Bearer {server.site.key('admin', 'api')}",
            "--checks=not_a_server_error,response_schema_conformance,content_type_conformance",
            f"--max-examples={os.environ.get('METERBOOK_TEST_EXAMPLES', 3)}",
            f"--phases={phases}",
        ]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert re.search(r"Tested: [3-9]\d", run.stdout)


def test_a_table_of_details_is_changed_key_by_key(site):
    for ids in ({"stripe": "c1", "lago": "l"}, {"stripe": "c2"}, {"orb": "o", "lago": ""}):
        answer = ok(site.admin.patch("/v1/customers/acme", json={"external_ids": ids}))
        assert answer["changes"]
    assert answer["customer"]["external_ids"] == {"stripe": "c2", "orb": "o"}


def test_a_retry_on_a_server_whose_clock_is_behind_adds_nothing(lite):
    lite.terms(catalog(more=PLANS))
    held = lite.subscriptions
    for day, edit in [
        ("03-20", lambda: held.add("b", "small")),
        ("03-21", lambda: held.change("b", "large")),
        ("03-22", lambda: held.end("b")),
    ]:
        for clock, changes in (("00:00:01", True), ("00:00:00.9", False)):
            lite.at(f"{day}T{clock}")
            assert bool(edit().changes) == changes
    held.add("b", "small", start="2026-05-01")
    assert held.end("b").changes == []
    with pytest.raises(Refused, match="already has the plan small from"):
        held.add("b", "small")


def test_a_cancellation_and_a_downgrade_can_be_taken_back(site):
    site.shop.terms(catalog(more=PLANS))

    def post(path, **said):
        return site.admin.post(f"/v1/subscriptions{path}", json={"customer": "b", **said})

    ok(post("", plan="large"))
    site.at("03-21")
    ok(post("/change", plan="small", at="2026-04-01"))
    ok(post("/end", at="2026-05-01"))
    assert "resume that subscription" in post("", plan="large").json()["detail"]
    assert post("/end", at="").status_code == 422
    ok(post("/resume"))
    assert "keep or" in post("/change", plan="large").json()["detail"]
    (now,) = ok(post("/change", plan="large", later="drop"))["subscriptions"]
    assert (now["end"], now["changes"]) == (None, [])
