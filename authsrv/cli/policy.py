"""The `authsrv policy` commands that only read. The others are generated."""

from dataclasses import asdict
from typing import Annotated

import typer

from authsrv.cli import shared
from authsrv.server.clients import rulebook

OneResource = Annotated[str | None, typer.Option("--resource", help="For this resource only.")]


def list_rules(context: typer.Context, limit: shared.Limit = None, json: shared.Json = False) -> None:
    """List the rules, the default and the switches."""
    from authsrv.server.manage.apps import policy

    with shared.snapshot(context) as db:
        book = rulebook.load(db)
    shared.show_list(map(policy.RuleView.record, book.all()[:limit]), json, policy.KIND.listing.when_empty)
    if not json:
        print()
        shared.show({name.replace("_", "-"): value for name, value in asdict(book.options).items()}, as_json=False)


def explain(context: typer.Context, client_id: str, resource: OneResource = None, json: shared.Json = False) -> None:
    """Explain one client's verdict. Fetches nothing."""
    from authsrv.server.manage.apps import verdicts

    with shared.instance(context) as instance, instance.database.snapshot() as db:
        explanation = verdicts.explain(db, instance.settings.issuer, client_id, resource)
    decision = explanation.decision
    record: dict[str, object] = {
        "verdict": decision.verdict,
        "rule": decision.rule.pattern if decision.rule else None,
        "rule_id": decision.rule.id if decision.rule else None,
        "why": decision.why,
        "resource": explanation.resource.url if explanation.resource else None,
        "groups": [" or ".join(rule.groups) for rule in decision.binding if rule.groups],
        "scopes": sorted({name for rule in decision.binding for name in rule.scopes if decision.permits(name)}),
        "lost": [f"{rule} ({rule.id})" for rule in decision.matched if rule is not decision.rule],
    }
    if len(explanation.by_resource) > 1:
        record["by_resource"] = {url: one.verdict for url, one in explanation.by_resource.items()}
    shared.show(record, json)
