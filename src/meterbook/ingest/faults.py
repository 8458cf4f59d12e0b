"""Why a row is not an event."""


class BadRow(Exception):
    """A row to reject. Rows with one `cause` fail for one reason, which `remedy` may mend."""

    def __init__(
        self, reason: str, cause: str | None = None, remedy: str = "", content: str | None = None
    ) -> None:
        super().__init__(reason)
        self.cause, self.remedy, self.content = cause, remedy, content

    @property
    def reason(self) -> str:
        return f"{self}; {self.remedy}" if self.remedy else str(self)
