"""Commands about the server: serve, keys, portal and webhooks."""

from typing import Annotated

import typer

from meterbook.cli.frame import Limit, Name, OneCustomer, Report, Session, app, command, group, more
from meterbook.cli.options import KafkaSettings, options_of
from meterbook.cli.output.text import table
from meterbook.operations.access import KeyRequest, KeyRevocation, LinkRequest
from meterbook.operations.webhooks import SecretRotation, WebhookRequest

keys = group("keys", "Make, list and revoke keys to the server.")
webhooks = group("webhooks", "Manage the endpoints that are told what happens.")
portal = group("portal", "Make, list and revoke links to the customers' portal.")

_HERE = "http://127.0.0.1:8080"
Url = Annotated[
    str,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="METERBOOK_URL",
        help=f"The server's address. Default: $METERBOOK_URL, or {_HERE}.",
    ),
]
Endpoint = Annotated[int, typer.Argument(metavar="ID")]


@command(app, "serve")
def serve(
    session: Session,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1, this machine alone.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65_535, help="Default: 8080. 0 takes a free one.")
    ] = 8080,
    scheduler: Annotated[
        bool,
        typer.Option(help="Whether this server closes periods and does the rest of the routine."),
    ] = True,
    kafka_settings: KafkaSettings = None,
) -> Report:
    """Take events over HTTP, serve the API and the console, and run the month.

    Example: meterbook serve --port 8080
    """
    from meterbook.api.helpers import Whereabouts
    from meterbook.cli.commands.kafka import settings_in
    from meterbook.server.serving import serve

    session.open().disconnect()
    where = Whereabouts(session.location, session.clock)
    address = serve(where, host, port, scheduler, settings_in(kafka_settings))
    return Report({"address": address}, [])


@command(keys, "create", options_of(KeyRequest, "name"))
def create_key(session: Session, request: KeyRequest) -> Report:
    """Make a key, and print it this once. Its name is the actor in the history.

    Example: meterbook keys create gateway --scope ingest --source api
    """
    made = request.run(session.open(create=True))
    return Report(made, [made.key])


@command(keys, "list")
def list_keys(session: Session) -> Report:
    """List keys, without their secrets."""
    from meterbook.access.keys import Key

    found = session.open().keys.list()
    rows = ((key.name, key.scope, key.source, key.created_at, key.revoked_at) for key in found)
    return Report(found, table(["name", "scope", "source", "created", "revoked"], rows), kind=Key)


@command(keys, "revoke", options_of(KeyRevocation))
def revoke_key(session: Session, request: KeyRevocation, name: Name) -> Report:
    """End a key at once, on every server. The close still waits for a source that has delivered."""
    return Report(request.run(session.open(), name), [f"Revoked {name}."])


@command(keys, "link")
def sign_in_link(session: Session, name: Name, url: Url = _HERE) -> Report:
    """Print an address that signs in to the console as a key, once, within 15 minutes."""
    link = session.open().sign_in_link(name, url)
    return Report({"url": link}, [link])


@command(portal, "link", options_of(LinkRequest, "customer"))
def portal_link(session: Session, request: LinkRequest, url: Url = _HERE) -> Report:
    """Print an address that shows one customer their own usage and invoices."""
    from meterbook.core.addresses import private_url

    base = str(private_url(url)).rstrip("/")
    made = request.run(session.open())
    said = {"id": made.id, "url": base + made.path, "expires_at": made.expires_at}
    return Report(said, [base + made.path])


@command(portal, "list")
def list_portal_links(session: Session, customer: OneCustomer = None) -> Report:
    """List the links that still work, without their secrets."""
    from meterbook.access.portal import PortalLink

    found = session.open().portal.list(customer)
    rows = ((str(link.id), link.customer, link.created_at, link.expires_at) for link in found)
    return Report(found, table([">id", "customer", "created", "expires"], rows), kind=PortalLink)


@command(portal, "revoke")
def revoke_portal_link(
    session: Session, link: Annotated[int, typer.Argument(metavar="ID")]
) -> Report:
    """End a link at once."""
    session.open().portal.revoke(link)
    return Report({"id": link}, [f"Revoked link {link}."])


@command(webhooks, "add", options_of(WebhookRequest, "url", flags={"topics": "--topic"}))
def add_webhook(session: Session, request: WebhookRequest) -> Report:
    """Add an endpoint, and print its signing secret this once.

    Example: meterbook webhooks add https://example.com/hooks --topic invoice.issued
    """
    made = request.run(session.open())
    return Report(made, [f"Added webhook {made.id}. Its secret is {made.secret}"])


@command(webhooks, "list")
def list_webhooks(session: Session) -> Report:
    """List endpoints, with the notices that each is owed."""
    from meterbook.core.instants import rfc3339
    from meterbook.integrations.webhooks.endpoints import Endpoint

    found = session.open().webhooks.list()
    rows = (
        (
            str(e.id),
            e.url,
            " ".join(e.topics) or "all",
            e.waiting,
            e.failed,
            f"paused until {rfc3339(e.paused_until)}"
            if e.paused_until
            else "disabled" * e.disabled,
        )
        for e in found
    )
    return Report(
        found, table([">id", "url", "topics", ">waiting", ">failed", ""], rows), kind=Endpoint
    )


@command(webhooks, "rotate", options_of(SecretRotation))
def rotate_webhook(session: Session, request: SecretRotation, endpoint: Endpoint) -> Report:
    """Give an endpoint a new signing secret, and print it this once.

    For 24 hours, each notice is signed with the old secret too.
    """
    made = request.run(session.open(), endpoint)
    return Report(made, [f"The new secret of webhook {made.id} is {made.secret}"])


@command(webhooks, "notices")
def list_notices(session: Session, endpoint: Endpoint, limit: Limit = None) -> Report:
    """List an endpoint's notices, the newest first."""
    from meterbook.integrations.webhooks.endpoints import Notice

    found = session.open().webhooks.notices(endpoint, limit := session.limit(limit))
    rows = ((n.message_id, n.topic, n.at, n.state, n.attempts, n.error) for n in found)
    text = table(["id", "topic", "at", "state", ">attempts", "last error"], rows)
    return Report(found, [*text, *more(len(found), limit)], kind=Notice)


@command(webhooks, "retry")
def retry_webhook(session: Session, endpoint: Endpoint) -> Report:
    """Have the server send again, now, all that an endpoint has not taken.

    This also enables one that was disabled by its answer of 410.
    """
    count = session.open().webhooks.retry(endpoint)
    return Report({"notices": count}, [f"Notices now due: {count:,}."])


@command(webhooks, "remove")
def remove_webhook(session: Session, endpoint: Endpoint) -> Report:
    """Remove an endpoint, and the notices that it is owed."""
    session.open().webhooks.remove(endpoint)
    return Report({"id": endpoint}, [f"Removed webhook {endpoint}."])
