"""A broker with a listener for each kind of security, an authorizer, and certificates made for the run."""

import base64
import datetime
import ipaddress
import json
import time

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from milena.topics.broker import LocalKafka

PASSWORD = "correct-horse-7"
KEY_PASSWORD = "battery-staple-9"
SESSION_SECONDS = 5
USERS = ("admin", "worker", "nobody", "reader")

_SECURITY = "org.apache.kafka.common.security"


def issue_certificate(folder, name, issuer=None, password=None):
    """Writes NAME.crt and NAME.key. With no issuer it is an authority. Gives what it takes to be an issuer."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            issuer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return subject, key


def unsigned_token(subject, lifetime=3600):
    """The kind of token that Kafka's built-in OAUTHBEARER validator takes."""
    now = int(time.time())
    parts = ({"alg": "none"}, {"sub": subject, "iat": now - 7200, "exp": now + lifetime})
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


def secure_kafka(folder):
    """Its PLAINTEXT listener is the administrator's door: the anonymous user may do anything."""
    authority = issue_certificate(folder, "ca")
    issue_certificate(folder, "broker", authority)
    issue_certificate(folder, "admin", authority, KEY_PASSWORD)
    issue_certificate(folder, "stranger", issue_certificate(folder, "other-ca"))
    (folder / "broker.pem").write_bytes((folder / "broker.key").read_bytes() + (folder / "broker.crt").read_bytes())

    plain = (
        f"{_SECURITY}.plain.PlainLoginModule required " + " ".join(f'user_{user}="{PASSWORD}"' for user in USERS) + ";"
    )
    scram = f"{_SECURITY}.scram.ScramLoginModule required;"
    oauth = f'{_SECURITY}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:admin;User:CN=admin",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.crt",
        "listener.name.mtls.ssl.client.auth": "required",
        "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl.plain.sasl.jaas.config": plain,
        "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.sasl.oauthbearer.sasl.jaas.config": oauth,
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.clear.plain.sasl.jaas.config": plain,
        # This listener ends each session after a few seconds, as clusters with expiring tokens do after an hour.
        "listener.name.brief.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.brief.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.brief.scram-sha-512.connections.max.reauth.ms": SESSION_SECONDS * 1000,
    }
    users = [f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={PASSWORD}]" for bits in (256, 512) for user in USERS]
    listeners = {"TLS": "SSL", "MTLS": "SSL", "SASL": "SASL_SSL", "BRIEF": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
    return LocalKafka(folder / "kafka", listeners=listeners, properties=properties, format_options=users)
