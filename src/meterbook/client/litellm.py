"""`UsageLogger`: a callback for LiteLLM's SDK and proxy, which writes each call to the spool."""

import atexit
from dataclasses import asdict
from typing import Any, final

from litellm.integrations.custom_logger import CustomLogger
from litellm.litellm_core_utils import logging_worker

from meterbook.client.client import Client
from meterbook.client.litellm_calls import CUSTOMERS, CustomerOf, Logged, usage_of
from meterbook.client.sender import logger
from meterbook.core.errors import Refused, quoted


@final
class UsageLogger(CustomLogger):  # type: ignore[misc]
    """`customer` says whose call it is: a name in `CUSTOMERS`, or a function of the `kwargs`."""

    def __init__(
        self, client: Client, *, customer: str | CustomerOf, bill_cache_hits: bool = False
    ) -> None:
        if not callable(customer) and customer not in CUSTOMERS:
            choices = ", ".join(CUSTOMERS)
            raise Refused(
                f"customer must be a function or one of {choices}, not {quoted(customer)}"
            )
        super().__init__()
        self._client, self._bill_cache_hits = client, bill_cache_hits
        self._customer_of = customer if callable(customer) else CUSTOMERS[customer]
        # LiteLLM empties its queue at exit, but only after the client has closed. This runs first.
        if drain := getattr(logging_worker.GLOBAL_LOGGING_WORKER, "_flush_on_exit", None):
            atexit.register(drain)

    def log_success_event(self, kwargs: Logged, *_: Any, **__: Any) -> None:
        self._track(kwargs)

    async def async_log_success_event(self, kwargs: Logged, *_: Any, **__: Any) -> None:
        self._track(kwargs)  # not on a thread, since none can start at exit

    # A stream that breaks has used tokens.
    log_failure_event, async_log_failure_event = log_success_event, async_log_success_event

    def _track(self, logged: Logged) -> None:
        usage = None
        try:
            if usage := usage_of(logged, self._customer_of, self._bill_cache_hits):
                self._client.track(**asdict(usage))
        except Exception:  # the call has been answered, so the log is all that is left
            what = usage or f"LiteLLM's call {logged.get('litellm_call_id')!r}"
            logger.exception("this usage was not recorded: %s", what)


# A caller who sends "no-log" turns off every callback whose class lacks this mark of LiteLLM's.
UsageLogger.__name__ = "_PROXY_MeterbookUsageLogger"
