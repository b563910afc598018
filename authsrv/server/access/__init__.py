"""May this grant go on? `entitlement` answers from `facts`, and `reconcile` revokes what a change no longer allows."""
