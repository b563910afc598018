"""What has happened: calls, approvals, attempts, grants and the audit log."""
