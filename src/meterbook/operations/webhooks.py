"""Requests about the endpoints that are told what happens."""

from typing import TYPE_CHECKING, Annotated

from msgspec import field

from meterbook.operations.request import Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.integrations.webhooks.endpoints import NewEndpoint


class WebhookRequest(Request):
    url: Annotated[str, about("The endpoint's address.", "URL")]
    topics: Annotated[list[str], about("The topics to send. Default: all.", "TOPIC")] = field(
        default_factory=list
    )

    def run(self, books: "Books") -> "NewEndpoint":
        return books.webhooks.add(self.url, self.topics)


class SecretRotation(Request):
    now: Annotated[bool, about("End the old secret at once, as after a leak.")] = False

    def run(self, books: "Books", endpoint: int) -> "NewEndpoint":
        return books.webhooks.rotate(endpoint, now=self.now)
