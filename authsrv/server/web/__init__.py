"""HTTP: endpoints for programs and pages for people."""
