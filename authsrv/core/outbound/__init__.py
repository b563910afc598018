"""Requests that the server makes to other hosts."""
