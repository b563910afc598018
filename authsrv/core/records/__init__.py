"""What the server writes down: the audit log, attempt timelines and the log."""
