"""What every feature stands on: settings, database, keys, fetcher, limits and records."""
