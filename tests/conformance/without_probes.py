"""The `authsrv` command, without the two requests by which it finds out early whether a vendor accepts it.

The suite would take each for a user's sign-in that went wrong. tests/connections tests both.
"""

from authsrv.cli import main
from authsrv.server.connections import registration, upkeep


async def nothing_is_wrong(*_):
    return None


if __name__ == "__main__":
    registration.why_turned_away = nothing_is_wrong
    upkeep._is_refused = nothing_is_wrong
    main()
