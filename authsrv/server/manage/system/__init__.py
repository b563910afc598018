"""Keys, webhooks, configuration files and backups."""
