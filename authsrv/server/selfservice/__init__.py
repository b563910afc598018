"""What users do for themselves: apps, sign-in methods, connections and personal access tokens."""
