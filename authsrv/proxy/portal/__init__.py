"""The portal: one URL for several MCP servers. It decides nothing, as each request goes through its member's guard."""
