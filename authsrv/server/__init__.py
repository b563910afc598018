"""The authorization server: its protocol endpoints, its pages, its console and its database."""
