"""Users, their sign-in methods, and their browser sessions."""
