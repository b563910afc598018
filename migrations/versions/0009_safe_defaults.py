"""Add what the safe defaults of release 0.3.0 need"""

import itertools
import re
from urllib.parse import urlsplit

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    op.add_column("tools", sa.Column("pages", _JSON, nullable=False, server_default="[]"))
    op.add_column("resources", sa.Column("tools_only_guard_heard_at", sa.Double(), nullable=True))
    op.execute("UPDATE resources SET tools_only_guard_heard_at = confirmed_at")  # No guard so far has judged more.
    op.add_column("tools", sa.Column("digest_before_hold", sa.Text(), nullable=False, server_default=""))
    op.add_column("tools", sa.Column("accepted_for", _JSON, nullable=False, server_default="{}"))
    op.add_column("tools", sa.Column("seen_by", sa.Text(), nullable=False, server_default=""))
    op.add_column("approvals", sa.Column("seen_digest", sa.Text(), nullable=False, server_default=""))
    op.add_column("resources", sa.Column("verifier_heard_at", sa.Double(), nullable=True))
    op.add_column("resources", sa.Column("admins_only", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("resources", sa.Column("served_path", sa.Text(), nullable=True))
    op.add_column("resources", sa.Column("served_for", sa.Text(), nullable=False, server_default=""))
    op.add_column("resources", sa.Column("is_gone", sa.Boolean(), nullable=False, server_default=sa.false()))
    for table, column in (
        ("groups", "former_name_key"),
        ("groups", "former_external_id"),
        ("scim_groups", "may_replace"),
    ):
        op.add_column(table, sa.Column(column, sa.Text(), nullable=True))
        op.create_index(f"ix_{table}_{column}", table, [column])
    op.add_column("groups", sa.Column("former_inherits_from", _JSON, nullable=False, server_default="[]"))
    op.add_column("scim_groups", sa.Column("inherits_from", _JSON, nullable=False, server_default="[]"))
    op.add_column("app_logins", sa.Column("last_revocation", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "app_revocations",
        sa.Column(
            "position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=False, nullable=False
        ),
        sa.Column("provider_id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=True),
        sa.Column("organization", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["provider_id"], ["providers.id"], name=op.f("fk_app_revocations_provider_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("position", name=op.f("pk_app_revocations")),
    )
    for column in ("provider_id", "subject", "expires_at"):
        op.create_index(f"ix_app_revocations_{column}", "app_revocations", [column])
    op.add_column("api_keys", sa.Column("maker_id", sa.Text(), nullable=True))
    op.create_index("ix_api_keys_maker_id", "api_keys", ["maker_id"])
    _find_makers_of_api_keys()
    op.add_column("audit", sa.Column("user", sa.Text(), nullable=True))
    audit = sa.table("audit", sa.column("user", sa.Text()), sa.column("details", _JSON))
    named_user = audit.c.details["user"].as_string()
    op.execute(audit.update().where(named_user.is_not(None)).values(user=named_user))
    op.create_index("ix_audit_user", "audit", ["user"])
    _share_out_the_call_log()
    for table in ("services", "connections", "connection_links", "approvals"):
        op.add_column(table, sa.Column("version", sa.BigInteger(), nullable=False, server_default="0"))
    _add_stored_upstreams()
    _give_short_names()
    _add_settings_of_services()
    op.add_column("groups", sa.Column("only_resources", _JSON, nullable=True))
    op.add_column("tool_rules", sa.Column("users", _JSON, nullable=False, server_default="[]"))


def _add_stored_upstreams() -> None:
    for column in ("upstream", "credential_header", "timeout", "pause_reason"):
        op.add_column("resources", sa.Column(column, sa.Text(), nullable=False, server_default=""))
    for column in ("allow_private", "identity_headers"):
        op.add_column("resources", sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("resources", sa.Column("credential_encrypted", sa.Text(), nullable=True))
    op.add_column("resources", sa.Column("paused_at", sa.Double(), nullable=True))
    op.create_table(
        "proxy_reports",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("file_mistake", sa.Text(), nullable=False),
        sa.Column("servers", _JSON, nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_proxy_reports")),
    )
    op.create_index("ix_proxy_reports_expires_at", "proxy_reports", ["expires_at"])


def _give_short_names() -> None:
    """Of resources that would get the same one, those under the last issuer come first, and then the oldest."""
    op.add_column("resources", sa.Column("short_name", sa.Text(), nullable=True))
    connection = op.get_bind()
    issuer = connection.scalar(sa.text("SELECT value FROM state WHERE name = 'served_as'"))
    rows = connection.execute(sa.text("SELECT id, name, url FROM resources WHERE id != 'openid' ORDER BY created_at"))
    taken = {"all", "none"}
    for row in sorted(rows, key=lambda row: not row.url.startswith(f"{issuer}/")):
        wanted = _short_name_for(row.name, row.url.removeprefix(issuer or ""))
        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        short_name = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
        taken.add(short_name)
        setting = sa.text("UPDATE resources SET short_name = :short_name WHERE id = :id")
        connection.execute(setting, {"short_name": short_name, "id": row.id})
    op.create_index("ix_resources_short_name", "resources", ["short_name"], unique=True)


def _short_name_for(name: str, url: str) -> str:
    parts = urlsplit(url.lower())
    for source in (name.lower(), *parts.path.split("/"), *(parts.hostname or "").split(".")[:-1]):
        slug = "-".join(re.findall("[a-z0-9]+", source))[:24].rstrip("-")
        if slug and not re.fullmatch(r"mcp|api|www|v?\d+", slug):
            return slug
    return "server"


def _add_settings_of_services() -> None:
    op.add_column("services", sa.Column("params", _JSON, nullable=False, server_default="{}"))
    op.add_column("services", sa.Column("accept_issuer", sa.Text(), nullable=False, server_default=""))
    op.add_column("services", sa.Column("unsafe_assume_pkce", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE services SET unsafe_assume_pkce = true WHERE mcp != ''")  # So it was for all of them.
    op.add_column("connections", sa.Column("times_refused", sa.BigInteger(), nullable=False, server_default="0"))


def _share_out_the_call_log() -> None:
    op.add_column("call_tallies", sa.Column("user", sa.Text(), nullable=False, server_default=""))
    op.add_column("calls", sa.Column("running_id", sa.Text(), nullable=True))
    is_running = sa.text("running_id IS NOT NULL")
    op.create_index(
        "ix_calls_running_id", "calls", ["running_id"], sqlite_where=is_running, postgresql_where=is_running
    )
    op.create_index("ix_calls_subject_position", "calls", ["subject", "position"])
    op.create_table(
        "call_shares",
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("pushed_out", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("pushed_out_at", sa.Double(), nullable=False, server_default="0"),
        sa.PrimaryKeyConstraint("subject", name=op.f("pk_call_shares")),
    )
    op.create_index("ix_call_shares_count", "call_shares", ["count"])
    op.execute(
        "INSERT INTO call_shares (subject, name, count) "
        'SELECT subject, coalesce(max("user"), subject), count(*) FROM calls GROUP BY subject'
    )
    if count := op.get_bind().scalar(sa.text("SELECT count(*) FROM calls")):
        op.execute(f"INSERT INTO state (name, value) VALUES ('call_count', '{count:d}')")  # noqa: S608


def _find_makers_of_api_keys() -> None:
    """From the audit log, as far as it goes back. A key that another key made has that one's maker."""
    connection = op.get_bind()
    entries = "SELECT actor, target FROM audit WHERE action IN ('api_key.add', 'api_key.rotate') ORDER BY id"
    makers: dict[str, str | None] = {}
    for actor, key_name in connection.execute(sa.text(entries)).all():
        kind, _, name = actor.partition(":")
        if kind == "user":
            makers[key_name] = connection.scalar(sa.text("SELECT id FROM users WHERE name = :name"), {"name": name})
        else:
            makers[key_name] = makers.get(name) if kind == "api-key" else None
    for key_name, maker_id in makers.items():
        setting = sa.text("UPDATE api_keys SET maker_id = :maker_id WHERE name = :name")
        connection.execute(setting, {"maker_id": maker_id, "name": key_name})
