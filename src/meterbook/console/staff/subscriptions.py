"""Adding, changing, ending and resuming a subscription: the form, its money, and then the edit."""

from collections.abc import Mapping
from typing import Any

from litestar import Response, get, post

from meterbook.api.calls import Call
from meterbook.api.paging import Name
from meterbook.books import Books
from meterbook.console.forms import once, texts
from meterbook.console.pages import under
from meterbook.console.refusals import causes
from meterbook.console.sessions import HOME, page
from meterbook.console.staff.customers import details_of
from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import rfc3339
from meterbook.operations.accounts import (
    Ending,
    NewSubscription,
    Resumption,
    SubscriptionChange,
    SubscriptionEdit,
)

Form = Mapping[str, str]
_ACTIONS = ("add", "change", "end", "resume")
_ASKED = ("customer", "subscription", "plan", "discount", "when", "date", "align", "end", "later")
_LABELS = {
    "plan": "Plan",
    "discount": "Discount",
    "start": "Date",
    "end": "Ends on",
    "reason": "Reason",
    "later=keep": "Keep them",
    "later=drop": "Drop them",
}


def _chosen(books: Books, action: str, form: Form) -> Any:
    """A default subscription has no id until its first invoice."""
    if action not in _ACTIONS:
        raise NotFound("there is no such page")
    books.check_known(name := form.get("customer", ""))
    if action == "add":
        return None
    wanted = form.get("subscription", "")
    held = books.subscriptions.list(name)
    found = [own for own in held if str(own.id) == wanted or (own.default and not wanted)]
    if not found:
        raise NotFound(f"{name} has no such subscription")
    return found[0]


def _request(books: Books, action: str, form: Form) -> SubscriptionEdit:
    given: dict[str, Any] = {name: text.strip() or None for name, text in form.items()}
    own = _chosen(books, action, form)
    times = {"now": None, "period-end": "period-end", "date": given.get("date")}
    times |= {"start": rfc3339(own.start)} if own else {}
    when = given.get("when") or "now"
    if when not in times or (when == "date") != bool(given.get("date")):
        raise Refused("choose “On a date” and give the date, or leave the date blank")
    discount = given.get("discount") and f"{given['discount'].removesuffix('%').strip()}%"
    common: dict[str, Any] = {"customer": form["customer"], "reason": given.get("reason")}
    common["retroactive"] = bool(given.get("retroactive"))
    if action == "add":
        more: dict[str, Any] = {name: given.get(name) for name in ("align", "end")}
        plan = given.get("plan") or ""
        return NewSubscription(**common, **more, plan=plan, start=times[when], discount=discount)
    common["subscription"] = own.id
    if action == "resume":
        return Resumption(**common)
    if action == "end":
        return Ending(**common, at=times[when])
    if not (given.get("plan") or discount):
        raise Refused("choose a plan or give a discount to change to")
    more = {name: given.get(name) for name in ("plan", "later")}
    return SubscriptionChange(**common, **more, at=times[when], discount=discount)


def _form(books: Books, action: str, form: Form, error: Refused | None) -> dict[str, Any]:
    """With its preview, once it has been filled in."""
    own, name = _chosen(books, action, form), form["customer"]
    asked = {key: form[key] for key in _ASKED if form.get(key)}
    errors, previewed = [error] if error else [], None
    if "when" in asked or action == "resume":
        try:
            previewed = _request(books, action, asked).preview(books)
        except Refused as refusal:
            errors.append(refusal)
    return {
        "action": action,
        "customer": details_of(books, name),
        "own": own,
        "has_others": bool(books.subscriptions.agreed_plans(name)),
        "plans": {
            plan.name: (plan.currency.code, plan.interval, plan.fee)
            for plan in books.catalog().plans.values()
        },
        "asked": asked,
        "reason": form.get("reason", ""),
        "previewed": previewed,
        "causes": list(dict.fromkeys(its for one in errors for its in causes(one, _LABELS))),
    }


def _make(books: Books, action: str, form: Form) -> str:
    _request(books, action, form).run_as_previewed(books, form.get("preview", ""))
    return f"{under(HOME, 'customer', id=form['customer'])}#subscriptions"


@get("/customer/subscription/{action:str}", needs="subscribe")
async def preview(request: Call, action: Name) -> Response[str]:
    values = await request.heavy(_form, action, dict(request.query_params.items()), None)
    return page(request, "customers/subscription.html", 422 if values["causes"] else 200, **values)


@post("/customer/subscription/{action:str}", needs="subscribe")
async def confirm(request: Call, action: Name) -> Response[str]:
    form = await texts(request)
    try:
        return await once(request, _make, action, form)
    except Refused as error:
        values = await request.heavy(_form, action, form, error)
        return page(request, "customers/subscription.html", 422, **values)


ROUTES = [preview, confirm]
