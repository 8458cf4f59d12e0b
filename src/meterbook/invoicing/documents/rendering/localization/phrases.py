"""The grammar of all the English that the engine writes into a document.

A document is stored in English and never changes, so it is translated by reading that English back.
Each phrase is a msgid in the translation files. A placeholder names another rule, or a kind of
value in `values.py`. A rule's phrases are tried in order. `{text}` is the user's, and is kept.
"""

import re

PLACEHOLDER = re.compile(r"\{(\w+)\}")

# Those of a line have the name of the kind of its `ref`.
_LINES = {
    "fee": ("{plan}, {days}", "{plan}"),
    "usage": ("{text}, {days}", "{text}"),
    "rate": ("{priced}, {days}", "{priced}"),
    "discount": ("{reduction}",),
    "cap": ("{reduction}",),
    "minimum": ("Top-up to the minimum of {amount}",),
    "draw": (
        "Paid from {credit}, which has {balance} left",
        "Returned to {credit}, which has {balance} left",
        "No longer paid from {credit}",
        "{drawn} counts toward {credit}, which has {balance} to go",
    ),
    "overage": ("Usage beyond {credit}, at {percent} of its price", "Usage beyond {credit}"),
    "true_up": (
        "True-up of {credit}: {used} of {amount} was used",
        "Change in the true-up of {credit}: {used} of {amount} was used",
    ),
    "prepaid": (
        "Instalment {place} of {count} for {credit}, {days}",
        "Payment for {credit}, {days}",
        "New terms for {credit}: its instalments so far come to {amount},"
        " and {invoiced} has been invoiced",
        "Refund of unused prepaid credit",
        "Refund of what went back to prepaid credit that had ended",
        "Prepaid credit that had been refunded, and that late usage has used",
        "Cancellation of {number}",
        "{text} (taken off the prepaid credit)",
        "{sale}, valid through {date}",
        "{sale}",
    ),
    "manual": ("{text} ({lines})", "{text}"),
    "offset": (
        "Not credited again: a credit note has already refunded this",
        "Not charged again: a credit note has refunded this",
    ),
    "retax": (
        "Credit for what was billed with tax at {percent}: taken off this rate",
        "Credit for what was billed with tax at {percent}",
    ),
    "interim": (
        "Usage in {period} through {date}; the period's invoice will list it and take this off",
        "Less what was invoiced on {number}",
    ),
    "void": ("{correction} ({lines})", "{correction}"),
    "write_off": (
        "{correction}: its tax, which is not reclaimed",
        "{correction} ({lines})",
        "{correction}",
    ),
    "rounding": ("Rounding",),
}

# What is put around a line's own words, which are `{line}`.
_AROUND_LINES = {
    "less_advance": (
        "{line}, {count} more from {date}",
        "{line}, {count} fewer from {date}",
        "{line}: credit for what was billed in advance",
        "{line}, less what was billed in advance",
        "{line}",
    ),
    "other_period": (
        "In advance for {period}",
        "Fee for {period}, billed in {billed}",
        "Usage for {period}, billed in {billed}",
        "Adjustment for {period}, billed in {billed}",
    ),
}

_PARTS_OF_LINES = {
    "plan": (
        *("Hourly fee", "Daily fee", "Weekly fee", "Monthly fee", "Quarterly fee", "Yearly fee"),
        "{text}",
    ),
    "priced": ("{text} ({choices})", "{text}"),
    "choices": ("{choices}; {choice}", "{choice}"),
    "choice": ("{percent} off", "{text}: other", "{text}"),
    "reduction": (
        "Discount of {percent} on {amount}",
        "Discount of {percent}",
        "Capped at the {amount} that a whole period on this plan would cost, before the discount",
        "Capped at the {amount} that a whole period on this plan would cost",
    ),
    "credit": (
        "prepaid credit",
        "free credit",
        "the credit for {period}",
        "the credit of {children} for {period}",
        "the credit of {children}",
        "the rollover of {step}",
        "{step}",
    ),
    "children": ("{children} and {text}", "{text}"),
    "step": ("{commitment} for {days}", "{commitment}"),
    "commitment": (
        *("the commitment", "the commitment {text}"),
        *("the free credit", "the free credit {text}"),
    ),
    "balance": ("{count} credits", "{amount}"),
    "drawn": ("{balance}",),
    "sale": ("Prepaid money", "Automatic top-up", "{count} credits", "{text}"),
    "correction": (
        "Cancellation of {number}",
        "Left over from the cancellation of {number}",
        "Write-off of {number}",
        "Reversal of the write-off of {number}",
    ),
    "lines": (
        "for line {places}",
        "for lines {places} and {count} more",
        "for lines {places}",
        "for what took its place",
    ),
    "period": ("the hour from {time} on {date}", "{days}", "{month}", "{quarter}", "{year}"),
    "billed": ("{month_name}", "{period}"),
}

# What `layout`, the price models and the catalog word for a terminal too.
_FIGURES = {
    "quantity": ("about {count}", "{percent}", "{count}"),
    "price": ("{amount} per pack of {count}", "{amount} per {count}", "{amount}"),
    "volume": (
        "The volume changes by {amount}",
        "{count} transaction, with a volume of {amount}",
        "{count} transactions, with a volume of {amount}",
    ),
    "payment_terms": ("Net {count}", "Due on receipt", "{text}"),
}

RULES: dict[str, tuple[str, ...]] = _LINES | _AROUND_LINES | _PARTS_OF_LINES | _FIGURES
