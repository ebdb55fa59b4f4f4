"""How one call went for its caller, for the gateway's metrics and its log."""

import logging
import time
from dataclasses import dataclass, field

from milena.workers.gateway.reply import HttpReply
from milena.workers.monitoring.gateway_metrics import CallOutcome, GatewayMetrics
from milena.workers.monitoring.logs import LimitedLog

_TIMEOUTS = (408, 499, 504)  # Some SDKs get a status that they do not retry, as sdk_retries.py explains.

log = LimitedLog(logging.getLogger(__name__))


@dataclass
class CallReport:
    reply: HttpReply
    began: float = field(default_factory=time.monotonic)
    caller: str | None = None
    provider: str | None = None  # The first choice, until one answers.
    first_content: float | None = None  # in seconds
    has_ending: bool = False  # The last record of its answer has come.
    error_status: int | None = None
    is_from_provider: bool = False
    own_error: str | None = None  # The message, if the gateway itself ended the call.
    is_repeat: bool = False  # It only tells an SDK's retry how its call ended.

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def outcome(self) -> CallOutcome:
        reply = self.reply
        if reply.response is None or not (self.has_ending or self.own_error):
            return "cancelled"
        if not reply.failed:
            return "answered"
        if self.first_content is not None:
            return "cut"
        # Keep-alives may have begun a stream, and so sent a 200, before the error came.
        status = (self.error_status or 500) if reply.is_streaming else reply.response.status
        if reply.is_sent and status in _TIMEOUTS:
            return "timeout"
        if status < 500 and not self.is_from_provider:
            return "rejected"
        return "failed" if reply.is_sent else "unsent"

    def publish(self, metrics: GatewayMetrics) -> None:
        if self.is_repeat:
            return
        outcome, response = self.outcome, self.reply.response
        metrics.call_ended(self.caller, self.provider, outcome, self.seconds)
        if outcome != "answered":
            status = response.status if response is not None else None
            facts = {
                "call_id": self.reply.call_id,
                "caller": self.caller,
                "provider": self.provider,
                "outcome": outcome,
                "status": status,
                "seconds": round(self.seconds, 3),
                "cause": None if outcome == "rejected" else self.own_error,  # A refusal may quote the request.
            }
            log.warning("a call was not answered", (outcome, status), facts)
