"""Checks the records that later bills depend on: terms, periods, grants and one-offs."""

from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import Connection, select

from meterbook.accounts import account_store, external_ids
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.catalog.rate_cards import store as card_store
from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.events.store.integrity import Mismatch
from meterbook.invoicing.documents.one_offs import ADDING, OneOff
from meterbook.payments import payment
from meterbook.storage import checked
from meterbook.storage.schema import catalogs, decisions, one_offs, payments


def changed_records(tx: Connection) -> list[Mismatch]:
    names = [*checked.changed_rows(tx), *(accounts := list(account_store.changed_accounts(tx)))]
    names += () if accounts else external_ids.out_of_step(tx)
    names += _unsound_cards(tx)
    return [
        *(Mismatch(name, checked.CHANGED) for name in names),
        *(Mismatch(name, "the history has it, and the books do not") for name in _missing(tx)),
    ]


def _unsound_cards(tx: Connection) -> list[str]:
    sound, unsound = card_store.sound_checksums(tx), dict[str, str]()
    for body in tx.scalars(select(catalogs.c.body).order_by(catalogs.c.version)):
        with suppress(Damaged):  # which is reported as a changed catalog
            cards = codec.decode(body, Catalog).rate_cards.values()
            unsound |= {card.checksum: card.name for card in cards if card.checksum not in sound}
    return [f"the rate card {name}" for name in unsound.values()]


def _missing(tx: Connection) -> Iterator[str]:
    applied = select(decisions.c.seq).where(
        decisions.c.kind.in_([catalog_store.APPLY, catalog_store.UPGRADE])
    )
    for seq in tx.scalars(applied.except_(select(catalogs.c.seq))):
        yield f"the catalog of seq {seq}"
    stored = set(tx.scalars(select(one_offs.c.id)))
    added = decisions.c.kind.in_(ADDING)
    for detail in tx.scalars(select(decisions.c.detail).where(added)):
        if (number := codec.decode(detail, dict[str, OneOff])["one_off"].id) not in stored:
            yield f"one-off {number}"
    paid = set(tx.scalars(select(payments.c.id)))
    yield from (f"payment {its.id}" for its in payment.as_recorded(tx) if its.id not in paid)
