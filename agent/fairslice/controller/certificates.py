"""The webhook's certificate: made, shared through a Secret, and renewed with no moment of distrust.

Every replica runs the same loop, and the Secret's version decides between two that renew at once. The API
server trusts the newest certificate and the one before it, which is served until that news has spread.
"""

import asyncio
import base64
import contextlib
import logging
import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fairslice.kube.api import STRATEGIC_MERGE, Api, ApiError
from fairslice.service import linux

log = logging.getLogger(__name__)

NAME = "fairslice-webhook"  # of the Service and the Secret
LIFETIME = timedelta(days=365)
RENEW_BEFORE = LIFETIME / 3
BACKDATE = timedelta(days=1)  # for clocks that differ
SPREAD = timedelta(minutes=2)
CHECK_INTERVAL_S, RETRY_S = 10.0, 1.0

_NEWEST, _PREVIOUS = "newest.pem", "previous.pem"  # each a certificate and its key
_PEM = serialization.Encoding.PEM


def make_pair(host: str, now: datetime) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - BACKDATE)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_text = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(_PEM) + key_text


def valid_certificate(pair: bytes, now: datetime) -> x509.Certificate | None:
    with contextlib.suppress(ValueError):
        certificate = x509.load_pem_x509_certificate(pair)
        matches = serialization.load_pem_private_key(pair, None).public_key() == certificate.public_key()
        if matches and certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc:
            return certificate
    return None


class Certificates:
    def __init__(self, api: Api, namespace: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ready = False
        self._api, self._namespace = api, namespace
        self._served = b""

    async def run(self) -> None:
        while True:
            try:
                await self._refresh(datetime.now(UTC))
                await asyncio.sleep(CHECK_INTERVAL_S)
            except ApiError as error:
                if error.status != 409:  # the other replica came first
                    log.warning("cannot check the webhook's certificate: %s", error)
                await asyncio.sleep(CHECK_INTERVAL_S if self.ready else RETRY_S)

    async def _refresh(self, now: datetime) -> None:
        path = f"/api/v1/namespaces/{self._namespace}/secrets/{NAME}"
        secret = await self._api.get(path)
        newest, previous = (
            base64.b64decode(secret.get("data", {}).get(key, "")) for key in (_NEWEST, _PREVIOUS)
        )
        certificate = valid_certificate(newest, now)
        if not certificate or certificate.not_valid_after_utc - now < RENEW_BEFORE:
            newest, previous = make_pair(f"{NAME}.{self._namespace}.svc", now), newest
            data = {
                _NEWEST: base64.b64encode(newest).decode(),
                _PREVIOUS: base64.b64encode(previous).decode(),
            }
            await self._api.replace(path, {**secret, "data": data})
            log.info("made a new certificate for the webhook")

        valid = {pair: found for pair in (newest, previous) if (found := valid_certificate(pair, now))}
        is_new = now - valid[newest].not_valid_before_utc < BACKDATE + SPREAD
        self._serve(previous if is_new and previous in valid else newest)
        await self._publish(b"".join(each.public_bytes(_PEM) for each in valid.values()))
        self.ready = True

    def _serve(self, pair: bytes) -> None:
        if pair != self._served:
            # ssl reads keys only from files.
            with os.fdopen(linux.memfd_create(NAME), "wb", buffering=0) as file:
                file.write(pair)
                self.context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._served = pair

    async def _publish(self, bundle: bytes) -> None:
        text = base64.b64encode(bundle).decode()
        for kind in ("mutatingwebhookconfigurations", "validatingwebhookconfigurations"):
            path = f"/apis/admissionregistration.k8s.io/v1/{kind}/fairslice"
            webhooks = (await self._api.get(path)).get("webhooks", [])
            if any(each["clientConfig"].get("caBundle") != text for each in webhooks):
                change = [{"name": each["name"], "clientConfig": {"caBundle": text}} for each in webhooks]
                await self._api.patch(path, {"webhooks": change}, STRATEGIC_MERGE)
