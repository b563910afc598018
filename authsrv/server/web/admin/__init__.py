"""The console and the API. Both are built from the same actions and listings."""
