"""What the server and the proxy share as HTTP servers: the connection, the process, logs and metrics."""

KEEP_ALIVE = 130
"""The default for idle connections. Caddy reuses one for 2 minutes, and gives 502 if we close it at that moment."""
