"""The database: tables, connections, transactions, locks and migrations."""
