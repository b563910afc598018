"""MCP's messages, and the rules on what may be called."""
