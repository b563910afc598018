"""All that the guard learns from authsrv, and all that it reports there."""
