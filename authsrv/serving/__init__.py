"""What the server and the proxy share as HTTP servers: the connection, the process, logs and metrics."""
