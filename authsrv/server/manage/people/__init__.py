"""Users, groups, identity providers, and users' folders."""
