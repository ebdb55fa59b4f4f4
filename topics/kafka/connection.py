"""One connection to one broker, with failures explained.

aiokafka's clients reduce every cause, a wrong password included, to "Unable to bootstrap". Commands therefore connect
here first.
"""

import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import errors

from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.kafka.internals.admin import BrokerConnection, open_connection, parse_servers, topic_metadata
from milena.topics.kafka.oauth import TokenError
from milena.topics.kafka.security import connection_options

# Without a handler Python prints aiokafka's own account of each failure, stack and all, beside the explanation.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())

# ValueError is what aiokafka raises for a SCRAM exchange that goes wrong, and Python for a malformed host name.
_FAILURES = (OSError, errors.KafkaError, ValueError)


@asynccontextmanager
async def connect(settings: KafkaSettings, address: tuple[str, int] | None = None) -> AsyncIterator[BrokerConnection]:
    """Connects to `address`, else to the first bootstrap server that answers. Raises SetupError."""
    options = connection_options(settings)
    servers = options.pop("bootstrap_servers")
    addresses = [address] if address else parse_servers(servers)
    connection = await _first_to_answer(addresses, settings, options)
    try:
        yield connection
    except (errors.KafkaError, TimeoutError) as failure:
        raise _explain(failure, f"{connection.host}:{connection.port}", settings) from None
    finally:
        connection.close()


async def _first_to_answer(
    addresses: list[tuple[str, int]], settings: KafkaSettings, options: dict[str, Any]
) -> BrokerConnection:
    causes = []
    for host, port in addresses:
        try:
            return await _open(host, port, options)
        except _FAILURES as failure:
            cause = _explain(failure, f"{host}:{port}", settings)
            if not isinstance(cause, Unreachable):
                raise cause from None  # A wrong password or certificate would fail on the other servers too.
            causes.append(str(cause))
    raise Unreachable("\n".join(causes))


async def _open(host: str, port: int, options: dict[str, Any]) -> BrokerConnection:
    connection = await open_connection(host, port, **options)
    if options.get("sasl_mechanism") == "OAUTHBEARER":
        try:
            await _require_accepted_token(connection)
        except BaseException:
            connection.close()
            raise
    return connection


async def _require_accepted_token(connection: BrokerConnection) -> None:
    """aiokafka takes the broker's refusal of a token for success. The next request is dropped, or answered blank."""
    with suppress(errors.KafkaConnectionError):
        metadata = await topic_metadata(connection, [])
        if metadata["brokers"]:
            return
    raise errors.SaslAuthenticationFailed


def _explain(failure: BaseException, broker: str, settings: KafkaSettings) -> SetupError:
    protocol, mechanism = settings.security_protocol, settings.sasl_mechanism
    if isinstance(failure, errors.KafkaConnectionError) and isinstance(failure.__cause__, ssl.SSLError):
        failure = failure.__cause__
    match failure:
        case TokenError():
            return SetupError(f"No OAuth token: {failure.args[0]}")
        case ssl.SSLCertVerificationError():
            return SetupError(
                f"The certificate of {broker} is not trusted: {failure.verify_message.rstrip('.')}. "
                "ssl.ca.location must hold the authority that signed it, and the broker must be reached by a name "
                "that the certificate lists."
            )
        case ssl.SSLError() if "CERTIFICATE" in str(failure.reason) or "UNKNOWN_CA" in str(failure.reason):
            return SetupError(
                f"{broker} wants a client certificate that it trusts ({failure.reason}). "
                "Check ssl.certificate.location and ssl.key.location."
            )
        case errors.UnsupportedSaslMechanismError():
            return SetupError(
                f"{broker} does not offer {mechanism}. Set sasl.mechanism to one that its listener enables."
            )
        case errors.IllegalSaslStateError():
            without_sasl = "SSL" if settings.uses_tls else "PLAINTEXT"
            return SetupError(
                f"{broker} does not use SASL on this port. Use its SASL port, or security.protocol {without_sasl}."
            )
        case errors.SaslAuthenticationFailed() if mechanism == "OAUTHBEARER":
            return SetupError(f"{broker} refused the OAuth token. Check its expiry, issuer, audience and scope.")
        case errors.SaslAuthenticationFailed():
            return SetupError(f"{broker} refused the {mechanism} login. Check sasl.username and sasl.password.")
        case socket.gaierror() | UnicodeError():
            return Unreachable(f"The host name of {broker} does not resolve. Check bootstrap.servers.")
        case TimeoutError():
            return Unreachable(
                f"{broker} did not answer within {settings.request_timeout_ms / 1000:g} s. "
                f"Check the address, any firewall, and that this port speaks {protocol}."
            )
        case ssl.SSLError() | ConnectionResetError() | BrokenPipeError() | errors.KafkaConnectionError():
            return Unreachable(f"{broker} closed the connection. {_why_a_broker_hangs_up(settings)}")
        case OSError():
            return Unreachable(
                f"Cannot connect to {broker}: {os.strerror(failure.errno) if failure.errno else 'no answer'}. "
                "Check bootstrap.servers, or start a local Kafka with `milena broker`. "
                "If `milena up` is running, add the flags that it printed."
            )
    return SetupError(f"{broker} could not be used with {protocol}: {type(failure).__name__}.")


def _why_a_broker_hangs_up(settings: KafkaSettings) -> str:
    """Kafka drops a client that speaks the wrong protocol without saying which one it wanted."""
    others = {
        "PLAINTEXT": "TLS or SASL",
        "SSL": "SASL_SSL, no TLS, or a client certificate that it trusts",
        "SASL_PLAINTEXT": "SASL_SSL",
        "SASL_SSL": "no TLS, or a client certificate that it trusts",
    }
    protocol = settings.security_protocol
    return f"security.protocol is {protocol}; unless the broker is restarting, this port wants {others[protocol]}."
