"""The one logger that every part of the guard writes to."""

import logging

log = logging.getLogger("authsrv.guard")
