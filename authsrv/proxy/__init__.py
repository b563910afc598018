"""The guard in front of an MCP server in any language."""
