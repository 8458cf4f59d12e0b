"""Feeds mutated text to the parsers that this project wrote, under caps on time and memory.

`python tests/support/fuzzing.py ROUNDS` runs it.
A parser may only answer, or refuse with its own error.
"""

import resource
import signal
import sys
from random import Random

from meterbook.catalog import values
from meterbook.core import decimals, formula, formula_parser, instants
from meterbook.ingest.faults import BadRow
from meterbook.ingest.times import TimeReader


def evaluated(text):
    parsed = formula_parser.parse(text)
    inputs = dict.fromkeys(formula.fields(parsed), "999999999999999999.5")
    return formula.evaluate(parsed, inputs | dict.fromkeys(formula.clocks(parsed), 1))


def reading(text):
    number = decimals.parse(text)
    return number and (decimals.plain(number), decimals.as_reading(number))


TIMES = [
    "2026-03-31T23:58:00.5+05:30",
    "14 Mar 2026 3:09 PM UTC",
    "1774999080123",
    "20260331T235800Z",
]
TIMES += [
    "Tue Mar 31 23:58:00 CST 2026",
    "31/03/26 23.58 (Asia/Tokyo)",
    "2026-W14-2",
    "9999-12-31T23:59-23:59",
]
NUMBERS = ["1234.5", "-1e-12", "9e9999", "0." + "3" * 300, ".5E+2", "8.5%"]
# Each with the errors that it may raise, and samples to start from.
PARSERS = {
    "formula": (
        evaluated,
        ValueError,
        [
            "min(a * 0.029 + 3e-1, `b c`.0) - -2",
            "((a)) * b.c * 1e99",
            'if(lower(a) == "x" or time("UTC") < "08:30", round(a / 3, 2), ceil(b))',
        ],
    ),
    "field": (formula.field_name, ValueError, ["usage.tokens", "`a.b`.c"]),
    "event time": (
        lambda text: TimeReader("America/Chicago", None).read(text, "at"),
        BadRow,
        TIMES,
    ),
    "given time": (lambda text: instants.in_zone(text), ValueError, TIMES),
    "duration": (instants.parse_duration, ValueError, ["1d12h", "90 m", "999999999w"]),
    "number": (reading, (), NUMBERS),
    "amount": (values.amount, ValueError, NUMBERS),
    "percentage": (values.percent, ValueError, NUMBERS),
}
PIECES = [*"0123456789 .,:-+*/()`_eEzZT\n\0\u0663\xb2\uff19\ud800\xdf\u0130", "min(", "00", "99"]


def mutated(chance, samples):
    text = chance.choice(samples)
    for _ in range(chance.randint(1, 4)):
        start = chance.randint(0, len(text))
        end = min(start + chance.choice([0, 1, 1, 4]), len(text))
        piece = chance.choice([chance.choice(PIECES), text[start:end], chance.choice(samples), ""])
        text = text[:start] + piece * chance.choice([1] * 12 + [2, 40, 5_000]) + text[end:]
    return text


def check(name, text):
    parse, refusal, _ = PARSERS[name]
    signal.setitimer(signal.ITIMER_VIRTUAL, 2)  # of processor time, after which it is killed
    try:
        parse(text)
    except refusal as error:
        if not 0 < len(str(error)) < 1_000:
            raise AssertionError("the message is not fit to show") from error
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return True


def main(rounds):
    def hung(*_):
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, hung)
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for name, (_, _, samples) in PARSERS.items():
        chance, taken = Random(name), 0
        for _ in range(rounds):
            text = mutated(chance, samples)
            try:
                taken += check(name, text)
            except Exception as error:
                error.add_note(f"{name}: {text[:200]!a}, of length {len(text)}")
                raise
        print(f"{name}: {taken:,} of {rounds:,} taken")
        assert taken


if __name__ == "__main__":
    main(int(sys.argv[1]))
