"""An authorization request, whether it came in the URL, was pushed, or is a device's."""

import re
from dataclasses import dataclass
from typing import Self

from authsrv.protocol.oauth.params import Params
from authsrv.server.core.db.models import PushedRequest

SECONDS = re.compile("[0-9]{1,12}")


@dataclass(frozen=True)
class AuthorizationRequest:
    """What decides the pages up to sign-in. Faults in the parameters are refused later, when they can be sent back."""

    params: Params
    prompt: frozenset[str]
    max_age: int | None
    """How old a sign-in the client accepts (OpenID Connect Core §3.1.2.1)."""
    push_digest: str | None
    is_device: bool
    resume_path: str
    """The path that brings the browser back to this request."""

    @classmethod
    def parse(cls, params: Params, resume_path: str, push: PushedRequest | None) -> Self:
        """`push` is the stored request that `params` come from, if they were pushed or are a device's."""
        is_device = push is not None and bool(push.user_code_mac)
        prompt = frozenset(" ".join(params.all("prompt")).split())
        max_ages = [int(sent) for sent in params.all("max_age") if SECONDS.fullmatch(sent)]
        if "login" in prompt:
            max_ages.append(0)
        max_age = None if is_device else min(max_ages, default=None)
        return cls(params, prompt, max_age, push.digest if push else None, is_device, resume_path)

    @property
    def client_id(self) -> str:
        return self.params.require("client_id")

    @property
    def is_silent(self) -> bool:
        """The client allows no page to be shown."""
        return "none" in self.prompt
