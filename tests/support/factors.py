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


class Phone:
    @classmethod
    async def enrol(cls, person, url="/account/authenticator"):
        await person.open("/account")
        phone = cls()
        page = await person.get(url)
        phone.app = pyotp.parse_uri(page.attribute("uri", "href"))
        phone.page = await person.submit(page, "/authenticator", code=phone.code())
        assert phone.page.status == 200, phone.page.text
        phone.recovery = phone.page.text.partition("earlier ones. ")[2].split()[:10]
        return phone

    def code(self, steps_ahead=0):
        return self.app.at(int(clock.now()) + 30 * steps_ahead)


class Key:
    def __init__(self):
        self.id = os.urandom(16)
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.count = 0
        self.handle = None

    def answer(self, page, origin="https://auth.test", verified=True, host="auth.test"):
        options = json.loads(next(found["data-passkey"] for _, found in page.tags if "data-passkey" in found))
        creating = "user" in options
        self.count = self.count + 1
        kind = "webauthn.create" if creating else "webauthn.get"
        client_data = json.dumps({"type": kind, "challenge": options["challenge"], "origin": origin}).encode()
        flags = 1 | 4 * verified | 64 * creating
        data = hashlib.sha256(host.encode()).digest() + bytes([flags]) + self.count.to_bytes(4)
        if creating:
            self.handle = options["user"]["id"]
            point = self.key.public_key().public_numbers()
            data += bytes(16) + len(self.id).to_bytes(2) + self.id
            data += cbor2.dumps({1: 2, 3: -7, -1: 1, -2: point.x.to_bytes(32), -3: point.y.to_bytes(32)})
            response = {"attestationObject": encode(cbor2.dumps({"fmt": "none", "attStmt": {}, "authData": data}))}
        else:
            signature = self.key.sign(data + hashlib.sha256(client_data).digest(), ec.ECDSA(SHA256()))
            response = {"authenticatorData": encode(data), "signature": encode(signature), "userHandle": self.handle}
        response["clientDataJSON"] = encode(client_data)
        return json.dumps({"id": encode(self.id), "rawId": encode(self.id), "type": "public-key", "response": response})

    async def register(self, person, page=None):
        page = page or await person.open("/account")
        return await person.submit(page, "/account/passkeys", credential=self.answer(page), name="Laptop")

    async def sign_in(self, person, page=None, **changes):
        page = page or await person.get("/account")
        return await person.submit(page, "/sign-in/passkey", credential=self.answer(page, **changes))
