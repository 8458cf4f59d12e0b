"""A drafted catalog and its command give the right totals, or the file is refused."""

import json
import shlex
from collections import Counter
from fractions import Fraction
from pathlib import Path

import openpyxl
import pytest

from scenario import write

EXPORTS = Path(__file__).parent / "exports"
FIRST, SECOND = "2026-04-02T10:00:00Z", "2026-04-02T10:00:02Z"


@pytest.fixture
def cli(cli):
    return cli.at("07-01")


def saved(content):
    return write("usage", json.dumps(content, indent=1) if isinstance(content, dict) else content)


def invoices(cli, arguments):
    drafted = cli.json(f"draft {arguments}")
    write("billing.toml", drafted["catalog"])
    return cli.json(drafted["command"].removeprefix("meterbook "))["issued"]


def assert_bills(cli, arguments, expected):
    """`expected` has totals for April, and for May where a name starts with `May`."""
    found = Counter()
    for invoice in invoices(cli, arguments):
        month = {"04": "", "05": "May "}[invoice["period_start"][5:7]]
        found.update(
            {month + line["meter"]: Fraction(line["quantity"]) for line in invoice["lines"]}
        )
    assert {name: found[name] for name in expected} == {
        name: Fraction(total) for name, total in expected.items()
    }


def stream(id_column):
    return [
        {"ts": time, "event": event, id_column: call, "prompt_tokens": prompt, "output": output}
        for time, event, call, prompt, output in (
            (FIRST, "chunk", "a", 100, 1),
            (SECOND, "done", "a", 100, 50),
            (SECOND, "done", "b", 20, 7),
        )
    ]


@pytest.mark.parametrize(
    ("name", "content", "quantities"),
    [
        (
            "export.csv",
            "Report\nTimestamp;Account;Model;Total Tokens;Cost;Request ID\n"
            "14.03.2026 10:00;acme;big;1.200;0,5;r1\n15.03.2026 10:00;acme;small;;Included;r2\n"
            "16.03.2026 10:00;acme;small;2.000.000;1,25;r3\n",
            {"events": "3", "total_tokens": "2001200", "cost": "1.75"},
        ),
        (
            "calls.csv",
            "Customer,Acme Inc\nPeriod,March\n\nDate,Time,Service,Units,response_time\n"
            '2026-03-14,10:00,Voice,"1,200",0.5\n2026-03-14,11:00,Data,7,1.5\n',
            {"events": "2", "units": "1207"},
        ),
        (
            "log.jsonl",
            [
                {
                    "ts": 1773500966 + n,
                    "event": "call",
                    "usage": {"in.out": 5},
                    "user": n % 2 or None,
                }
                for n in range(3)
            ],
            {"events": "3", "usage_in_out": "15", "unique_user": "1"},
        ),
    ],
)
def test_a_drafted_catalog_bills_its_file(cli, name, content, quantities):
    drafted = cli(f"draft {write(name, content)}").stdout
    write("billing.toml", drafted)
    command = next(line for line in drafted.splitlines() if "meterbook bill" in line)
    (invoice,) = cli.json(command.partition("meterbook ")[2])["issued"]
    assert {line["meter"]: line["quantity"] for line in invoice["lines"]} == quantities


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "openai-usage.csv",
            {"num_model_requests": 3, "input_tokens": 30_000, "output_tokens": 70_000},
        ),
        ("openai-usage.json", {"num_model_requests": 3, "input_tokens": 300, "output_tokens": 70}),
        (
            "claude-code.jsonl",
            {"events": 2, "message_usage_input_tokens": 120, "message_usage_output_tokens": 57},
        ),
        ("focus.csv", {"billed_cost": "3.75"}),
        ("green-button.csv", {"usage": 3, "May usage": 4}),
        ("green-button.csv --timezone America/Los_Angeles", {"usage": 3, "May usage": 4}),
        ("asterisk-Master.csv", {"events": 3, "billsec": 90}),
        ("ccusage.json", {"input_tokens": 300, "output_tokens": 70, "total_cost": "3.75"}),
        ("copilot.csv", {"quantity": 16, "net_amount": "0.64"}),
    ],
)
def test_exports(cli, name, expected):
    assert_bills(cli, f"{shlex.quote(str(EXPORTS))}/{name}", expected)


def bucket(**result):
    times = {"starting_at": "2026-04-30T00:00:00Z", "ending_at": "2026-05-01T00:00:00Z"}
    return {"data": [{**times, "results": [result]}], "has_more": False}


RECOGNIZED = {
    "OpenAI's costs": (
        "start_time,end_time,amount_value,project_id\n1775001600,1775088000,,\n"
        "1775088000,1775174400,2.5,p\n",
        ("p", "USD", "2.50"),
    ),
    "Anthropic's usage": (
        bucket(uncached_input_tokens=2_000_000, output_tokens=500_000, workspace_id="w"),
        ("w", "USD", "2.50"),
    ),
    "Anthropic's costs, in cents": (
        bucket(amount="250", currency="USD", workspace_id="w"),
        ("w", "USD", "2.50"),
    ),
    "the Anthropic Console": (
        "usage_date_utc,workspace,usage_input_tokens_no_cache,usage_output_tokens\n"
        "2026-04-02,w,2000000,500000\n",
        ("w", "USD", "2.50"),
    ),
    "OpenRouter": (
        "generation_id,created_at,cost_total,cost_cache,tokens_prompt,api_key_name\n"
        "g,2026-04-13 05:04:04.916,2.5,-1,100,k\n",
        ("k", "USD", "2.50"),
    ),
    "LiteLLM": (
        [{"request_id": "r", "startTime": FIRST, "spend": 2.5, "total_tokens": 9, "team_id": "t"}],
        ("t", "USD", "2.50"),
    ),
    "FOCUS": (
        f"BilledCost,ListCost,BillingCurrency,ChargePeriodStart,SubAccountId\n2.5,3,EUR,{FIRST},s\n",
        ("s", "EUR", "2.50"),
    ),
}


@pytest.mark.parametrize(("content", "expected"), RECOGNIZED.values(), ids=RECOGNIZED)
def test_a_recognized_export_bills_nothing_twice(cli, content, expected):
    (invoice,) = invoices(cli, saved(content))
    assert (invoice["customer"], invoice["currency"], invoice["total"]) == expected


SHAPES = {
    "many numbers": (
        f"time,{','.join(f'n{n}' for n in range(30))},lines_of_code\n{FIRST}{',2' * 31}\n",
        {"n0": 2, "n29": 2, "lines_of_code": 2},
    ),
    "a number that is mostly a word": (
        f"time,cost\n{FIRST},Included\n{FIRST},Included\n{FIRST},0.5\n",
        {"cost": "0.5"},
    ),
    "the times of the invoice and of the end first": (
        "Invoice Date,Usage End,Usage Start,Hours\n2026-05-02,2026-05-01,2026-04-30,24\n",
        {"hours": 24},
    ),
    "a stream among other lines": (
        [*stream("response_id"), {"ts": FIRST, "event": "ping"}],
        {"events": 2, "prompt_tokens": 120, "output": 57},
    ),
    "the parts of a request": (
        f"request_id,time,token_type,tokens\nr,{FIRST},input,100\nr,{FIRST},output,100\n",
        {"tokens": 200},
    ),
    "one id in several buckets": (
        {"hours": [{"start": time, "results": [{"id": "p", "gb": 5}]} for time in (FIRST, SECOND)]},
        {"gb": 10},
    ),
    "groups with totals": (
        {
            "accounts": [
                {
                    "id": 7,
                    "total_gb": 3,
                    "days": [{"day": "2026-04-30", "gb": 1}, {"day": "2026-05-01", "gb": 2}],
                }
            ]
        },
        {"gb": 1, "May gb": 2, "total_gb": 0},
    ),
    "dates as keys": (
        {"2026-04-30": [{"gb": 1}, {"gb": 1}], "2026-05-01": [{"gb": 4}]},
        {"gb": 2, "May gb": 4},
    ),
    "a breakdown inside each row": (
        {
            "daily": [
                {"date": FIRST, "tokens": 5, "cost": 1, "models": [{"tokens": 2}, {"tokens": 3}]}
            ]
        },
        {"events": 1, "tokens": 5, "cost": 1},
    ),
    "no header": (
        "acme;14.04.2026;10:00;1,5\nbolt;15.04.2026;10:00;0,5\n",
        {"events": 2, "column_4": 2},
    ),
    "a blank customer far down": (
        "time,Client Name,gb\n" + f"{FIRST},a,1\n" * 2_100 + f"{FIRST},,5\n{FIRST},N/A,5\n",
        {"gb": 2_110},
    ),
}


@pytest.mark.parametrize(("content", "expected"), SHAPES.values(), ids=SHAPES)
def test_other_shapes(cli, content, expected):
    assert_bills(cli, saved(content), expected)


GROWING = f"request_id,time,gb\nr,{FIRST},1\nr,{FIRST},2\n"
DOUBTS = {
    "two times": (
        "Rechnung,Leistung,gb\n2026-05-02,2026-04-20,2\n",
        "--map occurred_at=COLUMN",
        "--map occurred_at=Leistung",
        {"gb": 2},
    ),
    "only an end": (
        "period_end,gb\n2026-05-01,2\n",
        "--map occurred_at=COLUMN",
        "--set occurred_at=2026-04-30",
        {"gb": 2},
    ),
    "an offset": (
        "start,gb\n2026-04-30T20:00:00-07:00,2\n",
        "--timezone",
        "--timezone America/Los_Angeles",
        {"gb": 2},
    ),
    "lines that replace": (GROWING, "--id request_id --keep-last", None, {"gb": 2}),
    "lines that add up": (GROWING, "--id-from-content", None, {"gb": 3}),
    "an id of unknown meaning": (
        stream("turn_id"),
        "--id turn_id --keep-last --set type=usage",
        None,
        {"output": 57},
    ),
    "two lists": (
        {"usage": [{"date": FIRST, "amount": 5}], "credits": [{"date": FIRST, "amount": 2}]},
        "--rows usage",
        None,
        {"amount": 5},
    ),
    "buckets of things to count": (
        {"data": [{"start": FIRST, "results": [{"kind": "a"}, {"kind": "b"}]}]},
        "--rows data.results",
        None,
        {"events": 2},
    ),
    "a subtotal": (
        f"time,org,gb\n{FIRST},a,1\n{FIRST},b,2\n{FIRST},Total,3\n",
        "--null Total --skip-without org",
        None,
        {"gb": 3},
    ),
}


@pytest.mark.parametrize(("content", "asked", "answer", "expected"), DOUBTS.values(), ids=DOUBTS)
def test_a_doubt_is_refused_with_the_option_that_settles_it(cli, content, asked, answer, expected):
    assert asked in cli(f"draft {saved(content)}", 2).stderr
    assert_bills(cli, f"usage {answer or asked}", expected)


def test_each_number_with_no_meter_is_named_even_if_the_catalog_goes_to_a_file(cli):
    row = {"time": FIRST, "gb": 1, "fee": "$0.30", "tax_rate": 5, "steps": [1, 2]}
    said = cli(f"draft {saved({'rows': [row], 'totals': {'gb': 1}})}").stderr
    for name in ("fee (text such as '$0.30'", "tax_rate (a rate", "steps (a list", "totals.gb"):
        assert name in said


def test_a_sheet_with_no_header_whose_first_row_is_short(cli):
    workbook = openpyxl.Workbook()
    workbook.active.append([FIRST, 5])
    workbook.active.append([SECOND, 6, 1])
    workbook.save("usage.xlsx")
    assert_bills(cli, "usage.xlsx", {"events": 2, "column_2": 11, "column_3": 1})
