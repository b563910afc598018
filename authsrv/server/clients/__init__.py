"""MCP apps: document, registered and static clients."""
