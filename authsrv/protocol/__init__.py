"""The specifications' rules as pure functions: no I/O, no database, no framework."""
