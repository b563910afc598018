"""What an operator does. Every function takes the actor, and writes the audit log in its own transaction."""
