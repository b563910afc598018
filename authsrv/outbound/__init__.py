"""Requests to other hosts, which the server and `authsrv check` both make."""
