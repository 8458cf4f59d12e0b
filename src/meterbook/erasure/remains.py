"""Says where erased values still are."""

from collections.abc import Collection, Iterator

from sqlalchemy import Connection, Table, Text, func, or_, select

from meterbook.accounts import account_store
from meterbook.core.display import counted, some
from meterbook.erasure.events import Erasing
from meterbook.erasure.texts import Texts, is_unmistakable
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.stand_ins import erased_values_in
from meterbook.storage import schema

_MOST_LOOKED_FOR = 20
_ACCOUNTS = "a customer's own details or terms"
_IN_WORDS = {
    **dict.fromkeys(["customers", "account_history", "listings", "subscriptions"], _ACCOUNTS),
    "decisions": "the history",
    "imports": "the names of imported files",
    "streams": "the id of a customer",
    "external_ids": "external ids",
    "catalogs": "the catalog",
    "handovers": "the records of what was sent to a payment processor",
}


def documents_of(tx: Connection, payers: Collection[str]) -> list[str]:
    theirs = schema.documents.c.customer.in_(payers)
    return [*tx.scalars(select(schema.documents.c.number).where(theirs))]


def documents_holding(tx: Connection, texts: Texts, erasing: Erasing) -> Iterator[str]:
    table, erasure = schema.documents, erasing.erasure
    theirs = select(table).where(table.c.customer.in_(erasure.payers)).order_by(table.c.id)
    with tx.execute(theirs.execution_options(yield_per=100)) as found:
        for row in found:
            quoted = (texts.in_json(body, texts.near) != body for body in (row.body, row.basis))
            if any(quoted) or erased_values_in(Document.of(row), erasure.stand_in_for):
                yield row.number


def in_events(erasing: Erasing) -> Iterator[str]:
    for field, count in erasing.still_in.most_common():
        events = counted(count, "event")
        if field in ("id", "request_id"):
            yield f"The {field} of {events} holds the value. Ids stay, so that a repeat is known."
        elif erasing.where and field == erasing.where.field:
            yield (
                f"The field {field} of {events} holds the value in other letter case, or in a"
                " longer text. Erase that too, as `meterbook events list` shows it."
            )
        else:
            yield f"The field {field} of {events} holds the value. Erase by that field too."
    for field, why in erasing.needed.items():
        yield f"Some values of the field {field} stay, since {why}."


def in_children(tx: Connection, customer: str) -> Iterator[str]:
    for account in account_store.load_accounts(tx, [customer]).values():
        if children := sorted({membership.child for membership in account.customer.children}):
            yield f"Their children's events are unchanged. Erase for each: {some(children, 50)}."


def in_tables(tx: Connection, texts: Texts, but_for: Collection[Table]) -> Iterator[str]:
    """A search of every text in the books, so that it also finds what nobody thought of."""
    wanted = [text.lower() for text in texts.phrases if is_unmistakable(text)][:_MOST_LOOKED_FOR]
    places = set()
    for table in schema.metadata.sorted_tables if wanted else ():
        columns = [func.lower(its, type_=Text) for its in table.c if isinstance(its.type, Text)]
        tests = [column.contains(text, autoescape=True) for column in columns for text in wanted]
        is_searched = tests and table is not schema.documents and table not in but_for
        if is_searched and tx.scalar(select(select(table).where(or_(*tests)).exists())):
            places.add(_IN_WORDS.get(table.name, f"the table {table.name}"))
    if places:
        yield f"It is also in {'; in '.join(sorted(places))}."
