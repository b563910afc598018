"""What a running server does on timers."""
