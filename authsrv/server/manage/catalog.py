"""Every action and listing, by its path in the console and the API."""

from authsrv.server.manage import kinds
from authsrv.server.manage.system import configuration

KINDS = {kind.path: kind for kind in kinds.load_all()}
LISTINGS = {path: kind.listing for path, kind in KINDS.items()}
_DECLARED = [*(action for kind in KINDS.values() for action in kind.actions), configuration.APPLY]
ACTIONS = {action.path: action for action in _DECLARED if not action.command_line_only}
