"""The tools of each resource, the rules on who may call them, and the log of calls."""
