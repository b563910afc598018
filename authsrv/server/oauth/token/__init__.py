"""The token, revocation and introspection endpoints, and the tokens themselves."""
