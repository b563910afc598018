"""SEP-1686's tasks under mcp 1.x: a server, and with `python -m`, its client."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager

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


@asynccontextmanager
async def tasks_client(url, token):
    async with (
        httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False) as http,
        streamable_http_client(url, http_client=http) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        yield session.experimental


async def error_code(request):
    try:
        await request
    except McpError as error:
        return error.error.code


async def try_anothers_task(tasks, sealed_id):
    plain_id = sealed_id.rpartition(".")[0]
    codes = []
    for task_id in (sealed_id, plain_id):
        codes.append(await error_code(tasks.get_task(task_id)))
        codes.append(await error_code(tasks.cancel_task(task_id)))
        codes.append(await error_code(tasks.get_task_result(task_id, types.CallToolResult)))
    return {"error codes": codes, "listed": (await tasks.list_tasks()).tasks}


async def main(url, owner_token, other_token, prefix=""):
    async with tasks_client(url, owner_token) as tasks:
        quick = (await tasks.call_tool_as_task(f"{prefix}quick")).task.taskId
        slow = (await tasks.call_tool_as_task(f"{prefix}slow")).task.taskId
        async with tasks_client(url, other_token) as others_tasks:
            other = await try_anothers_task(others_tasks, slow)
        seen = {
            "other": other,
            "result": (await tasks.get_task_result(quick, types.CallToolResult)).content[0].text,
            "listed": {task.taskId for task in (await tasks.list_tasks()).tasks} == {quick, slow},
            "same id": (await tasks.get_task(slow)).taskId == slow,
            "cancelled": (await tasks.cancel_task(slow)).status,
        }
    print(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
else:
    app = build()
