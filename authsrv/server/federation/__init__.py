"""Turning an outside identity into a user."""
