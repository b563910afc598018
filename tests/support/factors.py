"""A phone's authenticator app, and a passkey in software."""

import hashlib
import json
import os

import cbor2
import pyotp
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from authsrv import clock
from authsrv.protocol.secret import encode

# Flags in WebAuthn's authenticator data (§6.1).
USER_PRESENT = 0x01
USER_VERIFIED = 0x04
HAS_CREDENTIAL_DATA = 0x40


class Phone:
    """An authenticator app. `page` is the page that followed enrolment, which lists the recovery codes."""

    @classmethod
    async def enrol(cls, person, url="/account/authenticator"):
        await person.open("/account")
        phone = cls()
        page = await person.get(url)
        phone.app = pyotp.parse_uri(page.attribute("uri", "href"))
        phone.page = await person.submit(page, "/authenticator", code=phone.code())
        assert phone.page.status == 200, phone.page.text
        phone.recovery_codes = phone.page.text.partition("earlier ones. ")[2].split()[:10]
        return phone

    def code(self, steps_ahead=0):
        return self.app.at(int(clock.now()) + 30 * steps_ahead)


class SoftwarePasskey:
    def __init__(self):
        self.id = os.urandom(16)
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.sign_count = 0
        self.user_handle = None

    def answer(self, page, origin="https://auth.test", verified=True, host="auth.test", form=0):
        """Return the credential, as JSON, that a browser would post for the page's passkey form."""
        options = json.loads([attrs["data-passkey"] for _, attrs in page.tags if "data-passkey" in attrs][form])
        creating = "user" in options
        self.sign_count += 1
        ceremony = "webauthn.create" if creating else "webauthn.get"
        client_data = json.dumps({"type": ceremony, "challenge": options["challenge"], "origin": origin}).encode()
        flags = USER_PRESENT
        if verified:
            flags |= USER_VERIFIED
        if creating:
            flags |= HAS_CREDENTIAL_DATA
        authenticator_data = hashlib.sha256(host.encode()).digest() + bytes([flags]) + self.sign_count.to_bytes(4)
        if creating:
            self.user_handle = options["user"]["id"]
            response = self._attestation(authenticator_data)
        else:
            response = self._assertion(authenticator_data, client_data)
        response["clientDataJSON"] = encode(client_data)
        return json.dumps({"id": encode(self.id), "rawId": encode(self.id), "type": "public-key", "response": response})

    def _attestation(self, authenticator_data):
        point = self.key.public_key().public_numbers()
        # In COSE's numbers: key type EC2, algorithm ES256, curve P-256, x and y.
        public_key = cbor2.dumps({1: 2, 3: -7, -1: 1, -2: point.x.to_bytes(32), -3: point.y.to_bytes(32)})
        aaguid = bytes(16)
        credential_data = aaguid + len(self.id).to_bytes(2) + self.id + public_key
        attestation = {"fmt": "none", "attStmt": {}, "authData": authenticator_data + credential_data}
        return {"attestationObject": encode(cbor2.dumps(attestation))}

    def _assertion(self, authenticator_data, client_data):
        signature = self.key.sign(authenticator_data + hashlib.sha256(client_data).digest(), ec.ECDSA(SHA256()))
        return {
            "authenticatorData": encode(authenticator_data),
            "signature": encode(signature),
            "userHandle": self.user_handle,
        }

    async def register(self, person, page=None):
        page = page or await person.open("/account")
        return await person.submit(page, "/account/passkeys", credential=self.answer(page), name="Laptop")

    async def allow_another(self, person):
        """Return the page on which another passkey can be registered."""
        page = await person.open("/account")
        return await person.submit(page, "/account/passkeys/another", credential=self.answer(page, form=-1))

    async def remove(self, person):
        page = await person.get("/account")
        return await person.submit(page, "/account/remove", credential=self.answer(page))

    async def sign_in(self, person, page=None, **changes):
        page = page or await person.get("/account")
        return await person.submit(page, "/sign-in/passkey", credential=self.answer(page, **changes))
