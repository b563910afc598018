"""Apps that have their own login: they sign their users in, and tell us who it was. docs/own-login.md has the flow."""
