"""Asking the user: the authorization endpoint, pushed and device requests, and consent."""
