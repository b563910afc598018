"""Storing a resource's upstream, and setting up how authsrv signs in there: by one key, or by a service."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Text, cast, select

from authsrv.protocol import short_names, text, urls
from authsrv.protocol.errors import InputError
from authsrv.server.core.db.models import Connection, ConnectionLink, Resource, Service
from authsrv.server.core.records.differences import SecretChange
from authsrv.server.manage.base.effects import UpstreamFindings
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import services, upstream_inspection, upstream_settings
from authsrv.server.manage.servers.upstream_settings import UpstreamFields
from authsrv.server.resources import stored

_INSPECTIONS = "upstreams to inspect"


def store(op: Operation, resource: Resource, wanted: UpstreamFields, *, from_file: bool) -> dict[str, SecretChange]:
    """Return what became of the key for everyone."""
    if not wanted.upstream.strip():
        if resource.upstream:
            raise InputError("it needs its upstream; to stop serving it, pause it or remove it")
        upstream_settings.refuse_without_upstream(wanted)
        op.set_fields(resource, {"allow_private": wanted.allow_private})
        return {}
    columns, credential = upstream_settings.parse(wanted, op.instance.settings)
    upstream_settings.check_served_path(str(resource.served_path))
    credential_before = stored.read_credential(op.instance, resource)
    if not resource.upstream:
        _check_earlier_services(op, resource, from_file=from_file)
    elif not from_file and _is_query_of_another_host(resource, wanted, columns["upstream"]):
        columns["credential_header"] = ""
    changed = op.set_fields(resource, columns)
    has_moved = "upstream" in changed
    if not (credential or has_moved or wanted.drop_credential or wanted.user_keys):
        credential = credential_before
    has_new_credential = credential != credential_before or (has_moved and bool(credential))
    if has_new_credential:
        _store_credential(op, resource, credential)
    upstream_settings.check_length(stored.destination_of(op.instance, resource, with_credential=True).url)
    if has_moved and "?" in resource.upstream:
        op.notes.append(f"The console and exports show {resource.upstream}. Make sure that it holds no secret.")
    if has_moved and credential_before and not credential:
        op.notes.append("The stored key is never sent to a new URL. It is forgotten, so give it again if it is needed.")

    for service in stored.services_of(op.db, resource):
        _keep_or_detach(
            op, resource, service, wanted, has_moved=has_moved, takes_one_key=has_new_credential and bool(credential)
        )
    if has_moved:
        _withdraw_permissions(op, resource)
    if changed or has_new_credential or wanted.user_keys:
        stored.mark_changed(op.db)
    if has_moved or has_new_credential or "allow_private" in changed or wanted.user_keys or _oauth_settings(wanted):
        inspect(op, resource, wanted, from_file=from_file)
    if not has_new_credential:
        return {}
    return {"credential": "removed" if not credential else "replaced" if credential_before else "set"}


def _oauth_settings(wanted: UpstreamFields) -> dict[str, Any]:
    """Those that were given. They belong to the upstream's service."""
    names = ("client_id", "client_secret", "accept_issuer", "unsafe_assume_pkce")
    return {name: getattr(wanted, name) for name in names if getattr(wanted, name)}


def _check_earlier_services(op: Operation, resource: Resource, *, from_file: bool) -> None:
    """One may be left over from another server that had this URL. A file, though, may declare the two together."""
    for service in stored.services_of(op.db, resource):
        if service.mcp:
            continue
        if from_file:  # Its services are applied after its resources.
            op.last_steps["earlier service", resource.id, service.id] = partial(_require_listed, op, resource, service)
        else:
            refuse_earlier_service(resource, service, resource.url)


def _require_listed(op: Operation, resource: Resource, service: Service) -> None:
    if ("service", service.name) not in op.listed_in_file and service in stored.services_of(op.db, resource):
        refuse_earlier_service(resource, service, resource.url, "If that is meant, list the service in the file")


def refuse_earlier_service(
    resource: Resource, service: Service, url: str, remedy: str = "Choose another name"
) -> NoReturn:
    raise InputError(
        f"each user's credential for the service {service.name} would be sent to the upstream of "
        f"{resource.short_name}, since that service names {url}. {remedy}. Or take that URL from the "
        f"service: `authsrv service set {service.name} --resource ...`"
    )


def _is_query_of_another_host(resource: Resource, wanted: UpstreamFields, new_url: str) -> bool:
    """Whether the key would go into a parameter that only the earlier upstream's URL had named."""
    is_carried_over = wanted.credential_header == resource.credential_header and "?" not in wanted.upstream
    has_new_host = urls.parse(new_url).origin != urls.parse(resource.upstream).origin
    return resource.credential_header.startswith(stored.IN_QUERY) and is_carried_over and has_new_host


def _store_credential(op: Operation, resource: Resource, credential: str) -> None:
    resource.credential_encrypted = None
    if credential:
        resource.credential_encrypted = op.instance.keys.encrypt(credential.encode(), stored.credential_place(resource))


def _keep_or_detach(
    op: Operation, resource: Resource, service: Service, wanted: UpstreamFields, *, has_moved: bool, takes_one_key: bool
) -> None:
    is_for_another_url = bool(service.mcp) and not services.is_at(service, resource.upstream)
    if is_for_another_url or takes_one_key or (wanted.user_keys and not service.api_key):
        detach(op, resource, service)
    elif has_moved and service.resources == [resource.key]:
        services.disconnect_all(op, service)


def detach(op: Operation, resource: Resource, service: Service) -> None:
    """The service goes, unless another resource uses it."""
    others = [key for key in service.resources if key != resource.key]
    if others:
        _withdraw_permissions(op, resource)
        services.put(op, replace(services.as_input(service), resources=others))
    else:
        services.remove(op, service.name)
        op.db.flush()


def _withdraw_permissions(op: Operation, resource: Resource) -> None:
    """Users let the resource use their credentials while it had the earlier URL, whichever services list it now."""
    for link in op.db.scalars(select(ConnectionLink).where(ConnectionLink.resource_id == resource.id)).all():
        op.db.delete(link)
    naming_it = select(Connection).where(cast(Connection.resource_ids, Text).contains(resource.id))
    allowing = op.db.scalars(naming_it.with_for_update()).all()
    for connection in allowing:
        connection.resource_ids = [resource_id for resource_id in connection.resource_ids if resource_id != resource.id]
    if allowing:
        op.notes.append(f"{resource.label} may no longer use {text.count(len(allowing), 'connection')} of users.")


def inspect(op: Operation, resource: Resource, wanted: UpstreamFields, *, from_file: bool = False) -> None:
    """Look at the upstream, and add the service that it needs. That comes last, when a file has added its own."""
    inspections = op.last_steps.setdefault(_INSPECTIONS, _Inspections(op, from_file))
    if isinstance(inspections, _Inspections):
        inspections.wanted[resource] = wanted


@dataclass
class _Inspections:
    """All of one action's upstreams are asked at once, since each fetch has the whole action run again."""

    op: Operation
    from_file: bool
    wanted: dict[Resource, UpstreamFields] = field(default_factory=dict)

    def __call__(self) -> None:
        instance = self.op.instance
        destinations = tuple(stored.destination_of(instance, one, with_credential=True) for one in self.wanted)
        found = self.op.fetch(destinations, lambda: upstream_inspection.inspect_all(instance, destinations))
        for (resource, wanted), findings in zip(self.wanted.items(), found, strict=True):
            services.check_upstream(self.op.db, resource)
            self.op.upstreams.append(self._set_up_sign_in(resource, wanted, findings))

    def _set_up_sign_in(
        self, resource: Resource, wanted: UpstreamFields, findings: UpstreamFindings
    ) -> UpstreamFindings:
        op = self.op
        name = resource.short_name
        is_refused = not findings.problem and findings.tools is None
        existing = stored.services_of(op.db, resource)
        given = _oauth_settings(wanted)
        if given and existing and existing[0].mcp:
            services.put(op, replace(services.as_input(existing[0]), **given))
        elif given and (existing or resource.credential_encrypted or wanted.user_keys):
            unused = f"{name} takes a key, and so has no use for {' or '.join(given)}"
            if not self.from_file:  # A file holds no key, so it may have been given one since.
                raise InputError(unused)
            op.notes.append(f"{unused}.")
        if resource.credential_encrypted:
            if is_refused:
                op.notes.append(f"{findings.upstream} has refused the key. Check it, and the header that carries it.")
            return replace(findings, sign_in="key")
        if existing:
            return replace(findings, sign_in="key" if existing[0].api_key else "oauth")
        if wanted.user_keys:
            services.put(op, _new_service(op, resource, api_key=True))
            op.notes.append("Each user is asked for their key at their first call.")
            return replace(findings, sign_in="key")
        if findings.sign_in == "oauth":
            self._add_mcp_service(resource, wanted)
        elif findings.sign_in == "key":
            op.notes.append(
                f"No call to {name} will work until it has a key: one for everyone (--credential-stdin), or each "
                "user's own (--user-keys)."
            )
        elif findings.problem:
            op.notes.append(f"Once it answers, have authsrv look at it again: `authsrv resource inspect {name}`.")
        return findings

    def _add_mcp_service(self, resource: Resource, wanted: UpstreamFields) -> None:
        service = replace(
            _new_service(self.op, resource, api_key=False),
            mcp=resource.upstream,
            allow_private=resource.allow_private,
            **_oauth_settings(wanted),
        )
        try:
            services.put(self.op, service)
        except InputError as error:
            problem = f"{error}. If it also takes a key, give one (--credential-stdin), or let users (--user-keys)"
            if not self.from_file:  # A file holds no key, so it may be about to be given one.
                raise InputError(problem) from None
            self.op.notes.append(f"Nobody can use {resource.short_name} yet. {problem}.")


def _new_service(op: Operation, resource: Resource, *, api_key: bool) -> services.NewService:
    taken = set(op.db.scalars(select(Service.name)))
    wanted = str(resource.short_name)
    name = short_names.first_free(wanted[: short_names.MAX_LENGTH - 4] if wanted in taken else wanted, taken)
    return services.NewService(name, [resource.url], label=resource.name, api_key=api_key)
