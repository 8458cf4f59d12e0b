"""Which columns of a bank statement hold what, by their headers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from meterbook.core.errors import Fields, Refused, did_you_mean, quoted
from meterbook.ingest.files.statement_amounts import Currencies, currencies_of

# Where a statement has several of a field that is read once, the earliest here is taken.
_HEADERS = {
    "invoice": "invoice, invoice number, invoice no, invoice id, Rechnung, Rechnungsnummer,"
    " Rechnungsnr, facture, numéro de facture, n° facture, n° de facture, factura,"
    " número de factura, nº factura, nº de factura",
    "amount": "amount, transaction amount, payment amount, amount paid, Betrag, Umsatz,"
    " Buchungsbetrag, Zahlbetrag, montant, montant de l'opération, importe, monto, cantidad",
    "credit": "credit, credits, credit amount, paid in, money in, deposit, deposits, Haben,"
    " Gutschrift, Eingang, Zahlungseingang, crédit, abono, abonos, haber, ingreso, ingresos,"
    " crédito",
    "debit": "debit, debits, debit amount, paid out, money out, withdrawal, withdrawals, Soll,"
    " Belastung, Lastschrift, Ausgang, Zahlungsausgang, débit, cargo, cargos, debe, gasto, gastos,"
    " débito",
    "direction": "direction, credit/debit, debit/credit, credit debit indicator, indicator,"
    " debit credit indicator, CdtDbtInd, CR/DR, DR/CR, C/D, D/C, Soll/Haben, Haben/Soll, S/H,"
    " Soll/Haben-Kennzeichen, sens, débit/crédit, crédit/débit, debe/haber, D/H, cargo/abono,"
    " signo",
    "reference": "transaction id, bank transaction id, bank reference, bank ref, FITID,"
    " AcctSvcrRef, transaction number, transaction no, TransferWise id, Transaktions-ID,"
    " Transaktionsnummer, Umsatz-ID, Bankreferenz, identifiant de transaction,"
    " identifiant de la transaction, id de transaction, référence bancaire, numéro d'opération,"
    " id de transacción, id de la transacción, referencia bancaria, número de operación,"
    " nº de operación, nº operación",
    # At one bank this is its own id, and at the next it is whatever the payer typed.
    "label": "transaction reference, reference, ref, reference number, reference no, Referenz,"
    " Referenznummer, référence, réf, referencia, id",
    "date": "booking date, posting date, posted date, post date, date posted, completed date,"
    " date completed, entry date, Buchungstag, Buchungsdatum, Buchung, date de comptabilisation,"
    " date comptable, fecha contable, date, Datum, fecha, transaction date, payment date, paid at,"
    " Zahlungsdatum, date opération, date d'opération, date de l'opération, fecha operación,"
    " fecha de operación, f. operación, value date, Wertstellung, Valuta, Valutadatum, Wert,"
    " date de valeur, date valeur, fecha valor, f. valor",
    "currency": "currency, currency code, ccy, Währung, devise, monnaie, moneda, divisa",
    "text": "description, transaction description, details, transaction details, narrative, memo,"
    " text, message, purpose, remittance, remittance information, remittance info,"
    " remittance text, payment reference, payment details, customer reference, particulars,"
    " end to end id, Verwendungszweck, Buchungstext, Beschreibung, Zahlungsreferenz,"
    " Kundenreferenz, Kundenreferenz (End-to-End), Vorgang/Verwendungszweck, Umsatztext,"
    " Mitteilung, libellé, libellé opération, libellé de l'opération, libellé simplifié, motif,"
    " détail, détails, communication, informations complémentaires, concepto, descripción,"
    " detalle, observaciones, movimiento, más datos",
    "payer": "payer, payer name, name, counterparty, counter party, counterparty name,"
    " Auftraggeber, Auftraggeber/Empfänger, Begünstigter/Zahlungspflichtiger,"
    " Begünstigter/Auftraggeber, Zahlungspflichtige*r, Name Zahlungsbeteiligter, émetteur, tiers,"
    " contrepartie, ordenante, remitente",
    "status": "status, state, Info, statut, état, estado",
    "balance": "balance, running balance, running bal, Saldo, Kontostand, Saldo nach Buchung,"
    " solde",
}
FIELDS = tuple(field for field in _HEADERS if field != "label")
_MANY = ("text", "currency")
_MONEY = ("amount", "credit", "debit", "balance")
_NEVER_CHOSEN = ("invoice", "amount", "credit", "debit", "direction")
_NUMBERED = re.compile(r"\s*[0-9]{1,2}$")
_UNIT = re.compile(r"(?i)(.+?)(?:\s+(?:in|en))?(?:\s*[(\[](.+)[)\]]|[\s_]+(\S+)|([€$£]))").fullmatch


@lru_cache(10_000)
def bare(text: str) -> str:
    """Without case, punctuation or accents, which banks also spell as in Waehrung."""
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text).casefold())
    return re.sub(r"(?<=[aou])e", "", letters) or text


KNOWN = [name for spellings in _HEADERS.values() for name in spellings.split(", ")]
_MEANINGS = {
    bare(name): (field, rank)
    for field, spellings in _HEADERS.items()
    for rank, name in enumerate(spellings.split(", "))
}


class Layout(Struct, frozen=True):
    names: Sequence[str]
    places: Mapping[str, Sequence[int]]  # by field
    currencies: Mapping[int, Currencies]  # that a header gives, as in Betrag (EUR)

    def has(self, *fields: str) -> bool:
        return any(field in self.places for field in fields)

    @property
    def lacks(self) -> str | None:
        if not self.has("amount", "credit"):
            return "amount"
        return None if self.has("invoice", "text", "label") else "text"


def check_map(mapped: Mapping[str, str]) -> None:
    for field in sorted(mapped.keys() - FIELDS):
        hint = did_you_mean(field, FIELDS) or f"; the fields are {', '.join(FIELDS)}"
        raise Refused(Fields("map"), f": a statement has no field {quoted(field)}{hint}")


def meaning_of(header: str) -> str | None:
    return _meaning(header)[0]


def _meaning(header: str) -> tuple[str | None, int, Currencies | None]:
    if found := _MEANINGS.get(bare(header)):
        return *found, currencies_of(header.strip(" )]")[-1:])
    if _MEANINGS.get(bare(_NUMBERED.sub("", header)), ("",))[0] in ("text", "label"):
        return "text", 0, None
    if (parts := _UNIT(header)) and (found := _MEANINGS.get(bare(parts[1]))):
        unit = currencies_of(parts[2] or parts[3] or parts[4])
        if (unit and found[0] in _MONEY) or (parts[2] and found[0] in ("date", "direction")):
            return *found, unit
    return None, 0, None


def layout_of(names: Sequence[str], mapped: Mapping[str, str]) -> Layout:
    """Raises ValueError if a mapped column is missing, or if two columns could be one field."""
    given = {field: _named(names, field, columns) for field, columns in mapped.items()}
    taken, found = {place for own in given.values() for place in own}, defaultdict(list)
    meanings = [_meaning(name) for name in names]
    unwanted = {*given, *(_MONEY[1:3] if "amount" in given else ())}
    for place, (field, rank, _) in enumerate(meanings):
        if field and field not in unwanted and place not in taken:
            found[field].append((rank, place))
    # Beside these two, an amount is the one before it was converted.
    if "credit" in given or ("credit" in found and "debit" in found):
        found.pop("amount", None)
    found["text"] += sorted(found.get("label", []))[1:] if "text" not in given else []
    places = {field: [place for _, place in sorted(own)] for field, own in found.items() if own}
    rivals = {field: places.get(field, []) for field in _NEVER_CHOSEN}
    if "amount" in places:
        rivals["amount"] = [*places["amount"], *rivals["credit"], *rivals["debit"]]
    for field, own in rivals.items():
        if len(own) > 1:
            raise ValueError(
                f"{quoted(names[own[0]])} and {quoted(names[own[1]])} could each be the {field};"
                f" say which with --map {field}=COLUMN"
            )
    places = {field: sorted(own) if field in _MANY else own[:1] for field, own in places.items()}
    units = {place: unit for place, (_, _, unit) in enumerate(meanings) if unit}
    return Layout(names, places | given, units)


def _named(names: Sequence[str], field: str, columns: str) -> list[int]:
    keys = [bare(name) for name in names]
    is_one = field != "text" or bare(columns) in keys
    places = []
    for column in [columns] if is_one else columns.split("+"):
        if bare(column) not in keys:
            raise ValueError(f"there is no column {quoted(column)}{did_you_mean(column, names)}")
        places.append(names.index(column) if column in names else keys.index(bare(column)))
    return places
