"""A stdio server on the official SDK. Under mcp 1.x it speaks only 2025-11-25, and under 2.x either era."""

import asyncio

try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

mcp = MCPServer("steps")
cancelled = []


@mcp.tool()
async def count(up_to: int, ctx: Context) -> str:
    for step in range(up_to):
        await ctx.report_progress(step + 1, up_to)
        await asyncio.sleep(0.02)
    return f"Counted to {up_to}."


@mcp.tool()
async def wait(name: str, ctx: Context) -> str:
    try:
        await ctx.report_progress(1)
        await asyncio.sleep(99)
    except asyncio.CancelledError:
        cancelled.append(name)
        raise
    return "Nobody cancelled it."


@mcp.tool()
def list_cancelled() -> str:
    return " ".join(cancelled) or "none"


mcp.run()
