"""Clients, workloads, and the policy that judges them."""
