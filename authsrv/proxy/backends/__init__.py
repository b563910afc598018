"""What stands behind the guard of an upstream: an HTTP server, or a command."""
