"""Runs simulated years, and prints the money that each pipeline would have misbilled."""

import argparse
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import postgres_server
from meterbook.core.decimals import round_half_up
from naive.terms import PLACES
from simulation.cash_year import CashYear
from simulation.company import Company
from simulation.contract_year import ContractYear
from simulation.eventful import EventfulCompany

FEWEST = 3  # customers
ROWS = {
    "meterbook": "Meterbook",
    "by the clock": "a pipeline that closes by the clock",
    "with repeats": "a pipeline that does not deduplicate",
}


def command_for(given, seed):
    flags = ["price_lists", "eventful", "contracts", "cash", "postgresql"]
    options = [f"--{flag.replace('_', '-')}" for flag in flags if getattr(given, flag)]
    options += [f"--customers {given.customers}"] * (given.customers != FEWEST)
    return f"make simulate SEED={seed}" + f' ARGS="{" ".join(options)}"' * bool(options)


def year(server, given, seed):
    with ExitStack() as stack:
        folder, numbers = Path(stack.enter_context(TemporaryDirectory())), count()

        def new_location():
            path = str(folder / f"{next(numbers)}.db")
            return stack.enter_context(server.database()) if server else path

        if given.contracts:
            company = ContractYear(seed, new_location)
        elif given.cash:
            company = CashYear(seed, new_location)
        else:
            kind = EventfulCompany if given.eventful else Company
            company = kind(seed, new_location, folder, given.price_lists, given.customers)
        try:
            return company.run(), company.seen
        except Exception:
            traceback.print_exc()
            again = command_for(given, seed)
            print(f"Seed {seed} fails on {company.shop.now:%d %B}: {again}", flush=True)
            return {}, Counter(failed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=1, help="the first")
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="at once")
    parser.add_argument("--postgresql", action="store_true")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--price-lists", action="store_true", help="with rate cards and seats")
    kinds.add_argument("--contracts", action="store_true", help="commitments, credit and children")
    kinds.add_argument("--cash", action="store_true", help="taxes, corrections and payments")
    parser.add_argument("--eventful", action="store_true", help="currencies, taxes and repricing")
    parser.add_argument("--customers", type=int, default=FEWEST, help="how many")
    given, money, seen = parser.parse_args(), Counter(), Counter()
    if given.customers < FEWEST:
        parser.error(f"a year has at least {FEWEST} customers")
    if (given.contracts or given.cash) and (given.eventful or given.customers != FEWEST):
        parser.error("--eventful and --customers do not go with --contracts or --cash")
    with ExitStack() as stack:
        binaries = given.postgresql and postgres_server.find_binaries()
        server = binaries and stack.enter_context(postgres_server.running(binaries, fsync="off"))
        pool = stack.enter_context(ProcessPoolExecutor(given.jobs, get_context("spawn")))
        seeds = range(given.seed, given.seed + given.seeds)
        for its_money, its_cases in pool.map(partial(year, server, given), seeds):
            money.update(its_money)
            seen.update(its_cases)

    print(f"{given.seeds - seen['failed']} of {given.seeds} seeds pass.")
    print(", ".join(f"{number:,} {what}" for what, number in (+seen).most_common() if what))
    if given.cash:
        print(f"The ledger's cash is the {written(money['cash'])} that the payments came to.")
    elif given.contracts:
        print_contracts(money)
    elif not given.eventful:  # whose amounts are in several currencies, and some are absurd
        print_misbilled(money)
    return bool(seen["failed"])


def written(amount, places=2):
    return f"{round_half_up(Fraction(amount), places):,}"


def print_contracts(money):
    print("The customers paid what they would have on time. The naive model never rounds:")
    for currency, places in PLACES.items():
        paid, off = (written(money[what, currency], places) for what in ("paid", "rounding"))
        print(f"  {currency} {paid} was paid, and the model differs by {off}")


def print_misbilled(money):
    def shown(amount):
        return f"{written(amount)} ({written(100 * amount / Fraction(money['right'] or 1))}%)"

    print(f"Punctual invoices would have come to {written(money['right'])}. Misbilled:")
    # The other pipelines are charged with all that they leave unbilled, so Meterbook is too.
    listed = {reason: money[reason] for reason in ("too_old", "waived", "held", "pending")}
    off_by = {**money, "meterbook": money["meterbook"] + sum(listed.values())}
    for key, words in ROWS.items():
        print(f"  {words}: {shown(off_by.get(key, 0))}")
    print("Meterbook's part, by the reason that it lists:")
    for reason, amount in (listed | {"none": money["meterbook"]}).items():
        print(f"  {reason}: {shown(amount)}")


if __name__ == "__main__":
    sys.exit(main())
