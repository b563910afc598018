"""The authorization server: authorize, consent, grants, tokens, revocation and discovery."""
