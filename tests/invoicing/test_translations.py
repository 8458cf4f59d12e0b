"""Every wording of the engine has a phrase, and every phrase is in each language that we ship."""

import ast
import re
from itertools import chain

import pytest
from babel.messages.pofile import read_po

from abroad import eventful_quarter, terms
from meterbook.core.tax import LEGAL_WORDS
from meterbook.invoicing.documents.rendering.localization.language import Language
from meterbook.invoicing.documents.rendering.localization.phrases import PLACEHOLDER, RULES
from meterbook.invoicing.documents.rendering.localization.reading import Phrase, read, read_item
from meterbook.invoicing.documents.rendering.localization.translation_files import SHIPPED
from meterbook.invoicing.documents.rendering.localization.values import KINDS
from scenario import ROOT, use

SOURCE = ROOT / "src/meterbook"
PHRASES = {*chain(*RULES.values())}


def nodes(kind, *folders):
    for path in sorted(chain(*((SOURCE / folder).rglob("*.py") for folder in folders))):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def wanted():
    """By msgctxt and msgid."""
    worded = {msgid for msgid in PHRASES if re.search("[A-Za-z]", PLACEHOLDER.sub("", msgid))}
    found = {(None, msgid) for msgid in (*worded, *LEGAL_WORDS.values())}
    for _, call in nodes(ast.Call, "invoicing/documents/rendering"):
        if name_of(call) == "say" and isinstance(call.args[0], ast.Constant):
            found.add((call.args[1].value if call.args[1:] else None, call.args[0].value))
    return found


@pytest.mark.parametrize("language", ["de", "es", "fr"])
def test_each_shipped_language_is_complete_and_has_nothing_spare(language):
    with (SHIPPED / f"{language}.po").open("rb") as file:
        messages = [message for message in read_po(file, abort_invalid=True) if message.id]
    assert {(its.context, its.id) for its in messages if its.string and not its.fuzzy} == wanted()
    assert Language(language).tag == language  # and its placeholders are right


def test_each_placeholder_has_a_meaning_and_comes_once():
    for msgid in PHRASES:
        names = PLACEHOLDER.findall(msgid)
        assert len(names) == len({*names})
        assert {*names} <= {*RULES, *KINDS, "line"}


# The calls that are given a line's words, with the place of that argument.
TAKE_WORDS = {
    "Item": 2,
    "item": 1,
    "refund": 1,
    "grant_credit": 3,
    "dated": 0,
    "words_for": 0,
    "_items": 1,
    "_sale": 1,
    "_undoing": 3,
}
NOT_ON_DOCUMENTS = {"checks.py", "uncovered.py"}
GIVES_WORDS = re.compile(r"(\w*_)?words|title_of|shown_title|lines_named|taken_off_as|label")


def given_to(variable, function):
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = zip(target.elts, node.value.elts, strict=True)
            yield from (value for name, value in pairs if getattr(name, "id", None) == variable)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == f"{variable}.append":
            yield node.args[0]


def literals(expression, function, seen):
    """Those that can become part of its value, through the function's own variables."""
    if isinstance(expression, ast.Constant) and isinstance(expression.value, str):
        yield expression.value
    elif isinstance(expression, ast.Name) and expression.id not in seen:
        seen.add(expression.id)
        for value in given_to(expression.id, function):
            yield from literals(value, function, seen)
    elif isinstance(expression, ast.FormattedValue):
        yield from literals(expression.value, function, seen)
    elif isinstance(expression, ast.IfExp):
        yield from literals(expression.body, function, seen)
        yield from literals(expression.orelse, function, seen)
    elif isinstance(expression, ast.Call):
        for argument in expression.args if name_of(expression) == "join" else ():
            yield from literals(argument, function, seen)
            yield from literals(expression.func.value, function, seen)
    elif isinstance(expression, ast.JoinedStr | ast.BinOp | ast.BoolOp | ast.List):
        for child in ast.iter_child_nodes(expression):
            yield from literals(child, function, seen)


def wordings_in(function):
    for node in ast.walk(function):
        if isinstance(node, ast.Return) and GIVES_WORDS.fullmatch(function.name):
            yield node.value
        elif isinstance(node, ast.Call):
            yield from (its.value for its in node.keywords if its.arg in ("description", "title"))
            if (place := TAKE_WORDS.get(name_of(node))) is not None:
                yield from node.args[place : place + 1]


def test_the_source_words_no_line_in_a_way_that_has_no_phrase():
    """If this fails, add the wording to `phrases.py`, and then to each .po file."""
    known = "\n".join(msgid for _, msgid in wanted())
    folders = "accounts/commitments", "credits", "invoicing", "limits", "rating"
    found = {
        (path.name, text)
        for path, function in nodes(ast.FunctionDef, *folders)
        if path.name not in NOT_ON_DOCUMENTS
        for wording in wordings_in(function)
        for text in literals(wording, function, set())
    }
    assert len(found) > 70  # the search still finds them
    unknown = {(name, text) for name, text in found if text.strip("% ") not in known}
    assert unknown == set()


def kept_in(phrase):
    """What was taken for the user's own text."""
    for name, value in phrase.values.items():
        if isinstance(value, Phrase):
            yield from kept_in(value)
        elif name == "text":
            yield value


def in_german(documents, *own):
    """Their lines, of which nothing but the user's `own` words may be left untranslated."""
    lines = [line for invoice in documents for line in invoice.lines if line.kind != "tax"]
    for line in lines:
        assert (phrase := read_item(line)), line.description
        assert {*kept_in(phrase)} <= {"Units", *own}, line.description
        if line.item != line.description:
            assert read(line.description.partition(": ")[0], "other_period"), line.description
    assert all(read(invoice.period, "period") for invoice in documents)
    german = Language("de_DE")
    return {" ".join(german.description(line).split()) for line in lines}


def test_fees_discounts_credit_and_corrections(lite):
    assert in_german(eventful_quarter(lite), "Porto", "Kulanz") >= {
        "Im Voraus für März 2026: Monatliche Grundgebühr, 5.–31. März 2026",
        "Nutzung für März 2026 (Abrechnung April): Units, 5.–31. März 2026",
        "Rabatt von 12,5 %, abzüglich des im Voraus berechneten Betrags",
        "Differenz zum Mindestbetrag von 500,00",
        "Prepaid-Guthaben, gültig bis 31. Dezember 2026",
        "Bezahlt aus Prepaid-Guthaben, Rest: 0,00",
        "Erstattung von ungenutztem Prepaid-Guthaben",
    }


@pytest.mark.parametrize(
    ("commitment", "expected"),
    [
        (
            'amount = 1_200\ninvoice = "monthly"\noverage = "120%"',
            "Rate 2 von 2 für Mindestabnahme, 1. März – 30. Apr. 2026",
        ),
        (
            'amount = 1_200\noverage = "120%"',
            "Nutzung über Mindestabnahme hinaus, zu 120 % des Preises",
        ),
        (
            'amount = 9_000\ninvoice = "as_used"',
            "Nachberechnung für Mindestabnahme: 2.000,00 von 9.000,00 genutzt",
        ),
        (
            'amount = [3_000, 100]\nrollover = "25%"\nname = "gold"\nend = 2028-03-01',
            "Bezahlt aus Mindestabnahme gold für 1. März 2026 – 28. Feb. 2027, Rest: 2.000,00",
        ),
    ],
)
def test_commitments(lite, commitment, expected):
    span = "start = 2026-03-01" + "\nend = 2026-05-01" * ("end" not in commitment)
    lite.terms(terms(more=f"[[customers.acme.commitments]]\n{span}\n{commitment}"))
    lite.send(use(1_000, "03-10"))
    lite.close_on("04-02")
    lite.send(use(1_000, "04-10"))
    lite.close_on("05-02")
    lite.send(use(5, "04-11"))
    lite.close_on("06-02")
    assert expected in in_german(lite.invoices.list(), "gold")


def test_seats_in_advance(lite):
    meter = 'aggregation = "time_weighted"\nvalue = "units"'
    plan = 'interval = "quarter"\nin_advance = ["units"]'
    lite.terms(terms("price = 90", meter=meter, plan=plan, subscription="start = 2026-04-01"))
    for seats, at in [(1, "04-01"), (1_201, "05-01"), (3, "06-01")]:
        lite.send(use(seats, at))
        lite.close_on(f"{at}T12:00")
    assert in_german(lite.invoices.list()) >= {
        "Im Voraus für Q2 2026: Units, 1.200 mehr ab 1. Mai 2026",
        "Im Voraus für Q2 2026: Units, 1.198 weniger ab 1. Juni 2026",
    }


def test_credits_with_a_plan_and_a_negotiated_price(lite):
    plan = 'credit_rate = "0.01"\ncredit = { credits = 5_000 }'
    subscription = 'start = 2026-03-01\noverrides = [{ discount = "20%" }]'
    lite.terms(terms(plan=plan, subscription=subscription))
    lite.send(use(1_000, "03-10"))
    assert in_german([lite.invoice_on("04-02")]) == {
        "Units (20 % Rabatt)",
        "Bezahlt aus Guthaben für März 2026, Rest: 4.200 Credits",
    }


def test_interim_invoices(lite):
    lite.terms(terms(plan="invoice_threshold = 100"))
    lite.send(use(130, "03-03"))
    lite.act_on_spend()
    lite.close_on("04-02")
    assert "Abzüglich des mit INV-000001 berechneten Betrags" in in_german(lite.invoices.list())


def test_an_hourly_plan(lite):
    lite.terms(terms(plan='interval = "hour"\nfee = 1', subscription="start = 2026-03-01T09:00:00"))
    first = lite.close_on("03-01T23:00").issued[0]
    assert in_german([first]) == {"Stündliche Grundgebühr"}
    assert Language("de").reword(first.period, "period") == (
        "die Stunde ab 09:00 UTC am 1. März 2026"
    )


def test_a_very_long_list_is_still_shown():
    children = " and ".join(f"team{n}" for n in range(500))
    words = Language("de").reword(f"the credit of {children}", "credit")
    assert words.replace(" und ", " and ") == f"Guthaben von {children}"
