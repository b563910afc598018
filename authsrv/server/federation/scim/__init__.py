"""SCIM 2.0 (RFC 7643, RFC 7644): an identity provider creates, changes and deactivates its users and groups."""
