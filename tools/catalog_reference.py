"""Prints docs/catalog-keys.md. The keys are the parser's own: each must have words here."""

from typing import get_args
from unittest.mock import patch

from meterbook.accounts import catalog_file
from meterbook.catalog.price_models import PRICE_MODELS
from meterbook.catalog.section import Section
from meterbook.core.ledger_accounts import LedgerAccount
from meterbook.metering.aggregations import AGGREGATIONS

# One of each table. The parser asks every table for every key that it may have.
SAMPLE = """
    sources.NAME = {}
    streaming = {}
    meters.NAME = {}
    events.TYPE = {}
    retention = {}
    sync.stripe = {}
    tax_rates.NAME = { changes = [{}] }
    compat.stripe = {}
    default_subscription = {}
    rate_cards.NAME = { file = "prices.csv", multipliers = [{}] }
    plans.NAME = { prices = [{ tiers = [{}] }], credit = {} }
    customers.ID.subscriptions = [{ changes = [{}], overrides = [{}] }]
    customers.ID.commitments = [{ instalments = [{}] }]
    customers.ID.parent_changes = [{}]
    customers.ID.top_up = {}
"""
PREFACE = """\
# Catalog keys

<!-- Made by `make docs`. Change tools/catalog_reference.py instead. -->

[The catalog](catalog.md) has examples. A key that is not here is an error.

| kind of value | written as |
| --- | --- |
| amount | `49`, `0.50` or `"0.50"`; always read as a decimal, and never negative |
| percentage | `"8.5%"`, with the sign |
| duration | `"90m"`, `"6h"`, `"1d12h"`; also `s` and `w` |
| time | `2026-03-01` or `2026-03-01T12:00:00`, in the customer's zone unless it has an offset |
| field | `tokens`; `usage.tokens` nests; `` `odd.name` `` is taken as it is |"""
ON_INVOICES = "shown on invoices"
SERIES = {
    "prefix": "`INV-` and `CN-` by default",
    "first": "the first number, by default 1. Once a series has begun, another needs a new prefix",
    "digits": "6 by default",
}
SUBSCRIBING = {
    "plan": "required",
    "start": "a time; required",
    "align": '`"calendar"`, the default, or `"start"`',
    "discount": "a percentage off the fee and usage",
}
PREFIX_FILTER = "the values of dimensions that it is for; one that ends in `*` is a prefix"
CREDIT_LIMITS = {
    "meter": "one or a list; it pays only for their usage",
    "where": PREFIX_FILTER,
    "priority": "from 0 to 100, and 50 by default; the lowest pays first",
}
LIMITS = {
    "spend_limit": "an amount for each period, before tax, at which [checks](limits.md) refuse",
    "prepaid_only": "`true` has checks refuse when no credit is left",
    "quotas": "a table of quantities for each period, by meter",
    "features": "a list of names that a check may ask about",
    "invoice_threshold": "an amount of unbilled spend that is"
    " [invoiced in mid-period](limits.md#interim-invoices)",
}
COUNTRY = "an ISO 3166 code, such as `DE`"
TAX_RATE = {
    "rate": "a percentage",
    "categories": "a table of the [categories](tax.md#a-rate-by-price) that have another"
    " percentage, or an exemption",
}
WORDS = {
    "policy": {
        "grace": 'how far past a period\'s end the watermark must be; `"6h"` by default',
        "max_age_periods": "the age bound, 2 by default; with 0, late usage is never billed",
        "review_above": "the size bound, as a part of the period's charges before grants and tax;"
        ' `"20%"` by default',
        "review_floor": "the least that the size bound can be; 100 minor units by default",
        "review_charge_above": "an amount, above which a period's own usage is"
        ' [held for review](concepts.md#the-charge-bound); `"automatic"`, the default;'
        ' or `"never"`',
        "skip_zero_invoices": "`true` sends [no invoice of zero](invoices.md#invoices-of-zero)",
        "adjustments": '`"next_invoice"`, the default, or `"amendment"`',
        "issue": '`"automatic"`, the default; or `"manual"`: the server prepares previews,'
        " and a person runs the close",
    },
    "seller": {
        **dict.fromkeys(["name", "tax_id"], ON_INVOICES),
        **dict.fromkeys(["address", "footer"], "text, or a list of lines"),
        "payment_terms": '`"Net 30"` by default; `"14 days"` and `"Due on receipt"` also do',
        "country": COUNTRY,
        "email": "given in [e-invoices](e-invoices.md)",
        "iban": "the account to pay into, shown on invoices",
        "locale": "for customers who have none of their own",
        "default_tax": "for customers who have no `tax` of their own",
        "round_totals_to": 'a table by currency, as in `{ KWD = "0.01" }`: each total is'
        " [rounded to a multiple](payments.md#totals-that-can-be-collected) of it",
    },
    "tax_rates.NAME": {
        "description": 'what invoices call it, such as "VAT"',
        **TAX_RATE,
        "changes": "a list of [later rates](tax.md#named-rates)",
        "exemption": 'in place of `rate`: `"reverse_charge"`, `"exempt"` or `"outside_scope"`',
        "service": "in place of `rate`: the name of a [tax service](tax.md#a-tax-service)",
        "note": "the words that the law requires on each invoice that bears it",
        "account_code": "in your own ledger, in place of that of `tax`",
    },
    "tax_rates.NAME.changes[0]": {"from": "a date, on the customer's clock; required", **TAX_RATE},
    "ledger": {"account_codes": "a table, by the name of an account"},
    "ledger.account_codes": dict.fromkeys(
        get_args(LedgerAccount), "its code in [your own ledger](month-end.md#the-ledger)"
    ),
    "numbering.invoice": SERIES,
    "streaming": {
        "types": "the event types that are [streamed](streaming.md); it may be empty",
        "brokers": 'Kafka\'s, as in `"kafka-1:9092,kafka-2:9092"`',
        "archive": 'where their events are kept: an absolute path, or `"s3://bucket/folder"`',
        "topic": "the topic that producers write to, unless they all send to the server",
        "source": "what the books call that topic; by default, its name",
        "keep_keys": "a duration: how long Flink"
        " [remembers an id](streaming.md#how-long-ids-are-kept); by default, for ever",
    },
    "events.TYPE": {
        "keep": "the only [fields to store](your-data.md#store-fewer-fields), beside those that"
        " meters read; it may be empty",
        "drop": "in place of `keep`: the fields not to store",
    },
    "retention": {
        "months": "how many whole months before the present one"
        " [stay in the database](your-data.md#a-retention-period); required",
        "move_to": 'where older events go: an absolute path, or `"s3://bucket/folder"`',
        "delete": "in place of `move_to`: `true` deletes them",
    },
    "sources.NAME": {
        "position": '`"events"`, the default; `"heartbeats"`, where many producers share it;'
        ' `"partitions"`, for [a Kafka topic](kafka.md#partitions-and-the-close); or `"ignored"`',
        "idle_after": "a duration: once silent for so long, it stands that far behind the present",
    },
    "meters.NAME": {
        "event": "the type that it reads; required",
        "aggregation": "one of [the aggregations](#aggregations); required",
        "value": "a field. All but `count` need this or a formula",
        "formula": "[a formula](catalog.md#formulas) that gives each event's value",
        "extends": "another meter, whose keys it inherits, but for `description` and `volume`",
        "volume": "where each value is a transaction's fee, the field that it is charged on;"
        " invoices then show the number of transactions and their volume",
        "derive": "a table of [formulas](catalog.md#derived-dimensions), each of which gives one"
        " more dimension",
        "default": "stands in for a field that is missing, null or empty. An event that has the"
        " value only in another spelling, as `Tokens` for `tokens`, stays unreadable",
        "where": 'every field must have one of its values; `""` matches a missing one. There are'
        ' no comparisons or patterns; write a value that looks like one as `[{ label = ">5" }]`',
        "unless": "leaves out an event that matches the whole table, or any table of a list",
        "dimensions": "the fields that prices may choose by, and that invoices break usage down by",
        "allow_negative": "`true` lets an event have a negative value, which else is unreadable."
        " For a `running_level`, it lets the level go below zero",
        "billable": "`false` marks a meter that no plan prices, so that its usage is not listed as"
        " unbilled",
        "disclose_inputs": "`true` puts its formulas, and the fields that they read, into"
        " [evidence](disputes.md#send-the-evidence)",
        "description": "its name on invoices",
    },
    "rate_cards.NAME": {
        "currency": "required; a plan that uses the card must have the same",
        "rows": "a list of tables, each of which is [a row](price-lists.md#rate-cards)",
        "file": "a CSV file or a spreadsheet beside the catalog, in place of `rows`",
        "per": "the units that a price is for, 1 by default; or a table of them, by meter",
        "prefixes": "the dimensions whose every value is a prefix, with no need of a star",
        "markup": "a percentage that is added to every price as the card is read",
        "multipliers": "a list; they apply to the card's meters, in every plan that uses the card",
        "ignore": "the columns of the file that are only notes",
        **dict.fromkeys(
            ["encoding", "decimal", "date_order", "sheet"],
            "how to read the file, as [the options of `ingest`](files.md) say it",
        ),
    },
    "rate_cards.NAME.multipliers[0]": {
        "times": 'the factor; required. With `by`, a table of factors, in which `"*"` stands for'
        " any other value",
        "by": "a dimension. Usage with a value that `times` lacks has no price",
        "where": PREFIX_FILTER,
        "meter": "one or a list; by default, all that the card or the plan prices",
        "description": "its name on invoices",
    },
    "plans.NAME": {
        "rate_cards": "one or a list; usage that none of `prices` takes goes to the first card"
        " that has a row for it",
        "multipliers": "a list, as for a rate card; one for the same usage as a card's replaces it",
        "currency": "an ISO 4217 code; required",
        "interval": "`hour`, `day`, `week`, `month` (the default), `quarter` or `year`",
        **dict.fromkeys(["fee", "minimum"], "an amount, for a whole period"),
        "fee_timing": '`"arrears"`, the default, or [`"advance"`](contracts.md#fees-in-advance)',
        "in_advance": "the meters that are [billed in advance](contracts.md#seats-in-advance)",
        "credit": "a table: the [credit that comes with each period](credit.md#credit-with-a-plan)",
        "credit_rate": "the price of one credit; its prices are then"
        " [in credits](credit.md#credits-as-a-unit)",
        "in_credits": "the meters whose prices are in credits; by default, all those in arrears",
        "prorate_included": "`false` keeps [allowances](concepts.md#allowances) whole in part of a"
        " period",
        "description": "the fee's name on invoices",
        "tax_category": "[that of its fee](tax.md#a-rate-by-price), and of prices that name none",
        "prices_include_tax": "`true` if its amounts [include tax](tax.md#prices-that-include-tax)",
        "prices": "a list; usage goes to the first that takes it. One that no usage can reach"
        " is refused",
        "policy": "overrides any of `[policy]`. A period has the policy of its last plan",
        "extends": "inherits all but `description`, `replaces` and `from`. Its own prices and cards"
        " come first, and its prices and multipliers replace those that are for the same usage",
        "replaces": "takes over from that plan. Plans that extend the old one are not affected",
        "from": "the time at which it does",
        **LIMITS,
    },
    "plans.NAME.credit": {
        **dict.fromkeys(
            ["amount", "credits"], "its size for a whole period; it needs one of these"
        ),
        "rollover": "the number of later periods for which what is left lasts; 0 by default",
        **CREDIT_LIMITS,
    },
    "plans.NAME.prices[0]": {
        "meter": "required",
        "where": "the values of its dimensions that this price takes",
        "model": "one of [the price models](#price-models); `unit` by default",
        "price": "of `per` units, or of a package",
        "per": "1 by default; it also holds for tiers",
        "size": "the units in a package",
        "tiers": "a list, for `graduated` and `volume`",
        "included": "free units in a whole period",
        "inherited": '`"keep"` or `"replace"`: what becomes of more specific inherited prices whose'
        " usage this one would take. It is required where there are any",
        "tax_category": 'in place of the plan\'s; `"standard"` is the usual one',
        "description": "its name on invoices",
    },
    "plans.NAME.prices[0].tiers[0]": {
        "up_to": "cumulative and inclusive; the last tier has none",
        "price": "a tier needs this, `flat` or both",
        "flat": "added once the tier is entered",
    },
    "customers.ID": {
        **dict.fromkeys(["name", "address", "tax_id", "po_number", "note"], ON_INVOICES),
        "timezone": "UTC by default",
        "country": COUNTRY,
        "locale": "[the language and formats](e-invoices.md) of their invoices, as in `fr_CA`",
        "email": "where a payment processor sends their invoices",
        "tax": "a percentage; or one or a list of [tax rates](tax.md)",
        "hold": "`true` stops all their documents",
        "skip_zero_invoices": "`true` or `false`, in place of the policy's",
        "spend_thresholds": "amounts, before tax; a [webhook](api.md#webhooks) says when a"
        " period's spend reaches each",
        "external_ids": "a table or a list of their ids in other systems. An event may"
        " [name the customer by one](concepts.md#whose-event-it-is), and `stripe` says"
        " [whom to collect from](stripe.md)",
        "metadata": "a table of your own, kept with the customer",
        "subscriptions": "a list; where it is given, it is all of them",
        "commitments": "a list of [commitments](credit.md#commitments)",
        "combine_invoices": "`true` sends [one invoice](companies.md#one-invoice-for-several-"
        "subscriptions) for subscriptions that close together",
        "parent": "the customer who [pays for their usage](companies.md)",
        "parent_changes": "a list of later parents",
        "pooled": 'which of `"tiers"`, `"allowances"` and `"credit"` their children share; all by'
        " default",
        **LIMITS,
        "top_up": "a table: the [credit that is sold when theirs is low](limits.md#top-ups)",
    },
    "customers.ID.top_up": {
        "below": "the balance under which credit is sold; required",
        "amount": "one top-up, before tax; required",
        "cap": "the most that is sold in one period; required",
        "currency": "needed only for a customer who is billed in several",
        "when_paid": "`true` has each pay for nothing until its invoice is paid",
    },
    "customers.ID.parent_changes[0]": {
        "at": "a time; required",
        "parent": 'who pays from then on; `""` for no one else',
    },
    "customers.ID.commitments[0]": {
        "name": 'needed where they have several; `"commitment"` by default',
        **dict.fromkeys(["start", "end"], "times; it covers from the first up to the second"),
        **dict.fromkeys(["amount", "credits"], "its size, or a list for a ramp; it needs one"),
        "per": '`"month"`, `"quarter"` or `"year"`: the time that each amount is for. A ramp is'
        " by the year unless this is given",
        "price": "what it costs in all, by default its amount; required with `credits`",
        "invoice": '`"upfront"`, the default; `"monthly"`, `"quarterly"` or `"yearly"`; or'
        ' `"as_used"`, with a true-up',
        "instalments": "a list, in place of `invoice`; they must add up to the price",
        "overage": "the price of usage beyond it, as a percentage of the usual price",
        "rollover": "the percentage of its amount that may roll into the next step or a renewal",
        "currency": "by default, that of their subscriptions",
        "child": "one or a list; it pays only for the usage of those children",
        "usage_only": "`true` keeps it from paying for fees",
        **CREDIT_LIMITS,
    },
    "customers.ID.commitments[0].instalments[0]": {
        "at": "the time at which it is invoiced; required",
        "amount": "before tax; required",
    },
    "customers.ID.subscriptions[0]": SUBSCRIBING
    | {
        "end": "a time",
        "bill_from": "the start of the first period to invoice; earlier ones were billed elsewhere",
        "credit_rate": "the price of one credit, in place of its plans'",
        "changes": "a list of later plans, discounts and credit rates",
        "overrides": "a list of [prices and discounts of its own](price-lists.md#overrides)",
    },
    "customers.ID.subscriptions[0].overrides[0]": {
        "meter": "one meter for a price or tiers; for a discount, any number, and by default all",
        "where": PREFIX_FILTER,
        "price": "in place of the plan's price",
        "per": "the units that the price or the tiers are for; required unless the plan's is 1",
        "tiers": "in place of the plan's price or tiers",
        "discount": "a percentage off. An override has one of `price`, `tiers` and `discount`",
        **dict.fromkeys(["from", "until"], "times; it holds from the first up to the second"),
    },
    "customers.ID.subscriptions[0].changes[0]": {
        "at": "a time; required",
        "plan": "with the same currency. A change needs this or one of the next two",
        "credit_rate": "the price of one credit from then on",
        "discount": 'the percentage from then on; `"0%"` ends one',
    },
    "default_subscription": SUBSCRIBING,
    "sync.stripe": {"collection": '`"send_invoice"`, the default, or `"charge_automatically"`'},
    "compat.stripe": {
        "customer_keys": "by event name, the key of the payload that holds the customer; see"
        " [Other billers' SDKs](producers.md#other-billers-sdks)"
    },
}
# Tables that only hold others, or that have the keys of another.
UNLISTED = {"", "numbering", "numbering.credit_note", "plans.NAME.policy", "sync", "compat"}


def main():
    asked = {}
    with patch.object(Section, "finish", lambda one: asked.update({one.path: set(one._asked)})):
        catalog_file.parse(SAMPLE)
    asked["rate_cards.NAME"].add("rows")  # a card that has a file is not asked for it
    keys = {path: its for path, its in asked.items() if path not in UNLISTED}
    assert keys == {path: set(words) for path, words in WORDS.items()}, keys
    print(PREFACE)
    for path, words in WORDS.items():
        also = " and `numbering.credit_note`" * (words is SERIES)
        print(f"\n## `{path.replace('[0]', '')}`{also}\n\n| key | |\n| --- | --- |")
        for meaning in dict.fromkeys(words.values()):
            names = ", ".join(f"`{key}`" for key in words if words[key] == meaning)
            print(f"| {names} | {meaning} |")
    print_classes("Aggregations", "quantity", AGGREGATIONS)
    print_classes("Price models", "charge", PRICE_MODELS)


def print_classes(title, heading, classes):
    print(f"\n## {title}\n\n| name | {heading} |\n| --- | --- |")
    for name, its_class in classes.items():
        needed = ", ".join(f"`{key}`" for key in its_class.required_keys)
        print(f"| `{name}` | {its_class.description}{f'; it needs {needed}' * bool(needed)} |")


if __name__ == "__main__":
    main()
