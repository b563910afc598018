"""Users' credentials at third-party services, which tools use on their behalf."""
