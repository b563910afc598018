"""The redirect to an identity provider and its callback: to sign in, to link an account, or for an admin's test."""

import json
from urllib.parse import urlencode

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import jwt
from authsrv.server.accounts import sessions, sign_in_methods
from authsrv.server.accounts.sign_in_methods import signed_out
from authsrv.server.core import redirect_state
from authsrv.server.core.db.models import BrowserSession, Provider, SignIn, User
from authsrv.server.core.records import attempts
from authsrv.server.federation import identities, joining, profile, providers
from authsrv.server.federation.profile import Profile, Prompt
from authsrv.server.federation.remote import remote_server
from authsrv.server.web import requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.factors import require_fresh_sign_in, retry_path
from authsrv.server.web.pages.sign_in import Linking, ask_to_sign_in, resume_attempt
from authsrv.server.web.pages.visitor import AnyVisitor, SignInFirstError, Visitor

router = APIRouter()

_LINK = "link"
"""The destination of the state that waits for a link to be confirmed."""


async def redirect_to_provider(visitor: Visitor, name: str, intent: dict[str, str], login_hint: str = "") -> Response:
    """Redirect to the named provider, and store `intent` with the OAuth `state` for the callback to read.

    `intent` has these keys:
      to       what to do on return: "sign in", "link" or "test"
      then     the path to go to afterwards
      session  for "link" and "test", the id of the session that must still be signed in
      again    present if the provider must make the user sign in again
      choose   present if the provider must let the user choose an account
      namesake present if the user has said that the account here with their name is someone else's
    """
    instance = visitor.instance
    network = visitor.device.source.network
    provider = await instance.database.read(providers.require, name)
    intent = intent | {"left_at": str(clock.now())}
    ticket = await instance.database.write(
        redirect_state.create, instance.keys, visitor.browser, network, provider.id, intent
    )
    prompt: Prompt = ""
    if "again" in intent:
        prompt = "login"
    elif "choose" in intent:
        prompt = "select_account"
        login_hint = ""  # With a hint, Entra and Google skip the choice.
    url = await providers.authorization_url(instance, provider, ticket, prompt=prompt, login_hint=login_hint[:254])
    return render.redirect(url)


@router.post("/sign-in/provider")
async def sign_in(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    intent = {"to": "sign in", "then": visitor.unseal(form.get("then"))}
    if form.get("again"):
        intent["again"] = "yes"
    if form.get("namesake"):
        intent["namesake"] = "yes"
    elif visitor.chooses_account:
        intent["choose"] = "yes"
    in_attempt = resume_attempt(intent["then"], "identity provider")
    name = form.require("provider")
    response = await redirect_to_provider(visitor, name, intent, form.get("hint") or "")
    if in_attempt:
        attempts.passed("identity provider", f"sent to {name}")
    return response


@router.get("/account/link")
async def offer_to_link(visitor: AnyVisitor) -> Response:
    """For someone who came by a provider, and had to sign in to their existing account first."""
    query = requests.query(visitor.request)
    then = visitor.unseal(query.get("then"))
    provider = await visitor.instance.database.read(providers.require, query.require("provider"))
    if visitor.user is None:
        raise SignInFirstError(visitor, _link_path(visitor, provider, then))
    if await visitor.instance.database.read(identities.of_user_at, visitor.user, provider):
        return render.go_to(visitor.request, then)
    await require_fresh_sign_in(visitor, _link_path(visitor, provider, then))
    return visitor.page("link_provider.html", provider=provider, then=then, sealed_then=visitor.seal(then))


def _link_path(visitor: Visitor, provider: Provider, then: str) -> str:
    return f"/account/link?{urlencode({'provider': provider.name, 'then': visitor.seal(then)})}"


@router.post("/account/link")
async def link(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account?done=linked")
    session = await require_fresh_sign_in(visitor, retry_path(visitor, form.get("then")))
    attempts.about(stage="identity provider", user=session.user.name)
    intent = {"to": "link", "then": then, "session": session.id}
    if form.get("choose"):
        intent["choose"] = "yes"
    return await redirect_to_provider(visitor, form.require("provider"), intent)


@router.get("/providers/{name}/callback")
async def callback(visitor: AnyVisitor, name: str) -> Response:
    instance = visitor.instance
    params = requests.query(visitor.request)
    attempts.about(stage="identity provider")
    provider = await instance.database.read(providers.require, name)
    state = params.get("state") or ""
    intent = await instance.database.write(redirect_state.consume, state, visitor.browser, provider.id)
    in_attempt = resume_attempt(intent["then"], "identity provider")
    if intent["to"] == "sign in":
        render.offer_on_error(visitor.request, "Back to signing in", intent["then"])
    elif intent["to"] == "link":
        render.offer_on_error(visitor.request, "Back to your account", "/account")
    else:
        render.offer_on_error(visitor.request, "Back to the identity providers", "/admin/providers")
    # A link or a test must finish in the session that started it.
    session = visitor.any_session
    if intent["to"] != "sign in" and (session is None or session.id != intent["session"]):
        raise signed_out()

    person = await providers.identify(
        instance, provider, redirect_state.RequestSecrets.of(instance.keys, state), params
    )
    if intent["to"] == "test":
        return await _show_test(visitor, provider, person)
    if person.ignored:
        attempts.passed("claims", "; ".join(person.ignored))
    if "again" in intent:
        _require_new_sign_in(provider, person, float(intent["left_at"]))
    elif 0 < person.signed_in_at < clock.now() - provider.max_age - 2 * jwt.LEEWAY:
        # OpenID Connect Core §3.1.3.7: the provider has ignored `max_age`, so ask outright for a new sign-in.
        return await redirect_to_provider(visitor, provider.name, intent | {"again": "yes"})

    if session and intent["to"] == "link":
        return await _ask_before_linking(visitor, provider, person, session, intent)
    try:
        cookie = await instance.database.write(_start_session, visitor, provider.name, person, "namesake" in intent)
    except joining.MayHaveAccount as refusal:
        then = _link_path(visitor, provider, intent["then"])
        may_be_namesake = isinstance(refusal, joining.NameTaken)
        linking = Linking(provider.name, provider.label, refusal.description, intent["then"], may_be_namesake)
        page = await ask_to_sign_in(visitor, then, refusal=refusal, linking=linking)
        return visitor.choosing_account_next(page)
    except Refusal as refusal:
        return visitor.choosing_account_next(render.error_page(visitor.request, refusal))
    if in_attempt:
        attempts.passed("sign-in", f"by {provider.label}, from {visitor.device.source.address}")
    return visitor.redirect_with_session(cookie, intent["then"])


def _require_new_sign_in(provider: Provider, person: Profile, asked_at: float) -> None:
    remote = remote_server(provider)
    if not person.signed_in_at:
        remedy = "Have the provider put auth_time in its ID tokens. At Entra, add it as an optional claim."
        raise remote.bad_response("it was asked for a fresh sign-in, and sent no auth_time", remedy)
    if person.signed_in_at < asked_at - 2 * jwt.LEEWAY:
        raise remote.bad_response("it was asked for a fresh sign-in, and reported an old one")


async def _ask_before_linking(
    visitor: Visitor, provider: Provider, person: Profile, session: BrowserSession, intent: dict[str, str]
) -> Response:
    """The browser may be signed in at the provider with another account than the user means, such as a private one."""
    kept = intent | {"person": profile.to_json(person), "provider": provider.name}

    def prepare(db: Session) -> tuple[str, bool]:
        user = sign_in_methods.recheck(db, session)
        identities.require_linkable(db, provider, person, user)
        network = visitor.device.source.network
        ticket = redirect_state.create(db, visitor.instance.keys, visitor.browser, network, _LINK, kept)
        return ticket.state, sign_in_methods.of(db, user).count == 0

    state, is_first_method = await visitor.instance.database.write(prepare)
    return visitor.page(
        "confirm_link.html",
        provider=provider,
        person=person,
        name=session.user.name,
        is_first_method=is_first_method,
        state=state,
        sealed_then=visitor.seal(intent["then"]),
    )


@router.post("/account/link/confirm")
async def confirm_link(visitor: AnyVisitor) -> Response:
    database = visitor.instance.database
    form = await visitor.form()
    render.offer_on_error(visitor.request, "Back to your account", "/account")
    attempts.about(stage="identity provider")
    intent = await database.write(redirect_state.consume, form.get("state") or "", visitor.browser, _LINK)
    session = visitor.any_session
    if session is None or session.id != intent["session"]:
        raise signed_out()
    in_attempt = resume_attempt(intent["then"], "identity provider")
    cookie = await database.write(_link, visitor, intent["provider"], profile.from_json(intent["person"]), session)
    if in_attempt:
        attempts.passed("sign-in", f"linked {intent['provider']}, from {visitor.device.source.address}")
    return visitor.redirect_with_session(cookie, intent["then"])


def _link(db: Session, visitor: Visitor, provider_name: str, person: Profile, session: BrowserSession) -> str:
    provider = providers.require(db, provider_name)
    how = identities.sign_in_of(provider, person)
    joining.hold_off_others_joining(db, provider, None)
    user = identities.link(db, provider, person, sign_in_methods.recheck(db, session)).user
    # Keep the session's own sign-in, unless the provider's had a second factor or the session came from a
    # one-time link and so records no method.
    if session.methods and not how.is_strong:
        how = session.sign_in
    return _start_confirmed_session(db, visitor, user, how)


def _start_session(db: Session, visitor: Visitor, provider_name: str, person: Profile, is_namesake: bool) -> str:
    provider = providers.require(db, provider_name)  # Its rules may have changed while we were talking to it.
    user = joining.admit(db, provider, person, is_namesake=is_namesake).user
    return _start_confirmed_session(db, visitor, user, identities.sign_in_of(provider, person))


def _start_confirmed_session(db: Session, visitor: Visitor, user: User, how: SignIn) -> str:
    try:
        return sessions.start(db, user, visitor.device, how)
    except Refusal as refusal:
        # Record that this provider confirmed the user. Otherwise a user who is overdue at two providers could
        # never sign in: each sign-in would be rolled back because of the other.
        refusal.commit = True
        raise


async def _show_test(visitor: Visitor, provider: Provider, person: Profile) -> Response:
    """Show an admin what the provider sent and what its rules would give, without signing anyone in."""

    def linked_user_name(db: Session) -> str | None:
        identity = identities.find(db, provider, person.subject)
        return identity.user.name if identity else None

    return visitor.page(
        "admin/provider-test.html",
        section="providers",
        done="",
        server=None,
        here=None,
        may_change=visitor.signed_in.role == "admin",
        provider=provider,
        person=person,
        access=profile.evaluate_access(provider, person.domains, person.groups),
        known_as=await visitor.instance.database.read(linked_user_name),
        claims=json.dumps(person.claims, indent=2, sort_keys=True),
    )
