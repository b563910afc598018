"""SEP-1686's tasks under mcp 1.x: a server, and with `python -m`, its client."""

import asyncio
import json
import os
import sys

import httpx
from mcp import ClientSession, McpError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.fastmcp import FastMCP

from authsrv.guard import Guard


def build():
    outer = FastMCP("tasks")
    server = outer._mcp_server
    server.experimental.enable_tasks()

    @server.call_tool(validate_input=False)
    async def call(name, arguments):
        async def work(_):
            await asyncio.sleep(60 if name == "slow" else 0)
            return types.CallToolResult(content=[types.TextContent(type="text", text="finished")])

        return await server.request_context.experimental.run_task(work)

    return Guard(outer.streamable_http_app(), issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"])


async def as_user(url, token, act):
    async with (
        httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False) as http,
        streamable_http_client(url, http_client=http) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        return await act(session.experimental)


async def main(url, owner_token, other_token):
    async def code_of(request):
        try:
            await request
        except McpError as error:
            return error.error.code

    async def owner(tasks):
        quick, slow = [(await tasks.call_tool_as_task(name)).task.taskId for name in ("quick", "slow")]

        async def other(theirs):
            ids = (slow, slow.rpartition(".")[0])
            asks = [theirs.get_task, theirs.cancel_task, lambda one: theirs.get_task_result(one, types.CallToolResult)]
            return [[await code_of(ask(one)) for ask in asks for one in ids], (await theirs.list_tasks()).tasks]

        return {
            "other": await as_user(url, other_token, other),
            "result": (await tasks.get_task_result(quick, types.CallToolResult)).content[0].text,
            "listed": {task.taskId for task in (await tasks.list_tasks()).tasks} == {quick, slow},
            "same id": (await tasks.get_task(slow)).taskId == slow,
            "cancelled": (await tasks.cancel_task(slow)).status,
        }

    print(json.dumps(await as_user(url, owner_token, owner)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
else:
    app = build()
