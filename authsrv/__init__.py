"""A self-hosted OAuth 2.1 authorization server for MCP."""
