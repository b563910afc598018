"""The tasks extension, in FastMCP."""

import asyncio
import os

from fastmcp import FastMCP
from fastmcp_tasks import TasksExtension

from authsrv.guard import Guard, caller

server = FastMCP("tasks")
server.add_extension(TasksExtension())


@server.tool(task=True)
async def work(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return caller().username


app = Guard(server.http_app(), issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"])
