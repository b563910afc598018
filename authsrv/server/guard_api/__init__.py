"""What guards ask of the server, and what they report to it."""
