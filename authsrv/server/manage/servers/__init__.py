"""MCP servers, with their tools, their rules and the services that they call."""
