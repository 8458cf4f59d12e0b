"""What must hold of any books that have grants."""

from collections import defaultdict
from fractions import Fraction


def ledger(shop):
    """The credit in each account, once the books have been checked."""
    assert shop.reconcile().diffs == []
    sums = defaultdict(Fraction)
    for entry in shop.ledger.journal():
        sums[entry.account] -= Fraction(entry.amount)
    assert sum(sums.values()) == 0
    return {name: amount for name, amount in sums.items() if amount and name != "receivable"}
