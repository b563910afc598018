"""The server's records: the audit log, attempt timelines and log output."""
