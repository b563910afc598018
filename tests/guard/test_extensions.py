"""Methods beyond MCP's core: skills (SEP-2640), and a server's own."""

import httpx2
import mcp_types as types
import pytest
from mcp import Client, MCPError, Method
from mcp.client.streamable_http import streamable_http_client
from mcp.extensions.skills.server import Skills
from mcp.extensions.skills.types import (
    GET_SKILL,
    LIST_SKILLS,
    READ_RESOURCE_DIRECTORY,
    GetSkillRequestParams,
    ListSkillsRequestParams,
    ReadResourceDirectoryRequestParams,
)
from mcp.server import MCPServer
from mcp.server.extension import Extension
from mcp.server.transport_security import TransportSecuritySettings

from tests.support.guarded import bearer, rpc
from tests.support.world import RESOURCE


class JobParams(types.RequestParams):
    job_id: str


class JobResult(types.Result):
    state: str


JOB_STATE = Method("com.example/jobs/state", JobParams, JobResult, name_param="jobId")


class Jobs(Extension):
    identifier = "com.example/jobs"

    def methods(self):
        async def state(context, params):
            return JobResult(state=f"{params.job_id} is done")

        return [JOB_STATE.server_binding(state)]


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


@pytest.fixture
def server(tmp_path):
    for name in ("payroll", "holidays"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: All about {name}\n---\nText\n")
    return MCPServer("test", extensions=[Skills(tmp_path), Jobs()])


def guarded_client(guarded, server, token, **options):
    any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    site = guarded(server.streamable_http_app(transport_security=any_host), **options)
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(site.guard), headers=bearer(token))
    return Client(streamable_http_client(RESOURCE, http_client=http), mode="2026-07-28")


@pytest.mark.parametrize("unlisted", ["allow", "deny"])
async def test_skills_are_governed_as_resources(guarded, server, token, unlisted):
    patterns = {"skill://payroll/*": ["notes:write"], "skill://holidays/*": []}
    connecting = guarded_client(guarded, server, token, resources=patterns, unlisted=unlisted)

    async with server.session_manager.run(), connecting as client:
        listed = await client.request(LIST_SKILLS, ListSkillsRequestParams())
        assert [skill.uri for skill in listed.skills] == ["skill://holidays/SKILL.md"]
        assert await client.request(GET_SKILL, GetSkillRequestParams(uri="skill://holidays/SKILL.md"))
        with pytest.raises(MCPError):
            await client.request(GET_SKILL, GetSkillRequestParams(uri="skill://payroll/SKILL.md"))
        assert await client.request(READ_RESOURCE_DIRECTORY, ReadResourceDirectoryRequestParams(uri="skill://holidays"))
        with pytest.raises(MCPError):
            await client.request(READ_RESOURCE_DIRECTORY, ReadResourceDirectoryRequestParams(uri="skill://payroll"))


async def test_a_custom_method_may_route_by_any_of_its_parameters(guarded, server, token):
    connecting = guarded_client(guarded, server, token, tools={"delete_note": "notes:write"})

    async with server.session_manager.run(), connecting as client:
        assert (await client.request(JOB_STATE, JobParams(job_id="j7"))).state == "j7 is done"


@pytest.mark.parametrize(
    ("message", "routed", "status"),
    [
        (rpc("jobs/state", jobId="j7", name="nightly"), "j7", 200),
        (rpc("jobs/state", name="delete_note"), "delete_note", 200),
        (rpc("jobs/state", jobId="j7"), "j8", 400),
        (rpc("jobs/state", jobId="j7", name="delete_note"), "j7", 400),
        (rpc("jobs/state", jobId="j7", uri="notes://private/1"), "j7", 400),
        (rpc("jobs/state", jobId="Delete-Note"), "Delete-Note", 400),
        (rpc("resources/subscribe", uri="notes://a", jobId="j7"), "j7", 400),
    ],
)
async def test_a_custom_method_cannot_disguise_a_listed_name(guarded, token, message, routed, status):
    site = guarded(tools={"delete_note": "notes:write"}, resources={"notes://private/*": "notes:write"})

    assert (await site.call(token, message, mcp_name=routed)).status_code == status
