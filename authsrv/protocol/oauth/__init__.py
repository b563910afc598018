"""The rules of OAuth, JWTs and DPoP, and the trust policy for clients."""
