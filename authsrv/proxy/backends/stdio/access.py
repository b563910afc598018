"""Noticing when a child's resource is paused, or every grant under which it was used has been revoked."""

from collections.abc import Callable

from authsrv.guard.issuer.link import IssuerLink


class AccessWatch:
    def __init__(self, on_all_revoked: Callable[[], None], on_pause: Callable[[], None]) -> None:
        self._on_all_revoked = on_all_revoked
        self._on_pause = on_pause
        self._link: IssuerLink | None = None
        self._public_ids: set[str] = set()

    def follow(self, link: IssuerLink) -> None:
        if link is not self._link:  # A reload may replace the guard, and keep the child.
            self.stop()
            self._link = link
            link.poll_listeners.add(self._look)
            link.polling.start()

    def add_grant(self, public_id: str) -> None:
        self._public_ids.add(public_id)

    def _look(self) -> None:
        if self._link is None:
            return
        revocations = self._link.tokens.revocations
        if revocations.pause_reason is not None:
            self._on_pause()
        elif self._public_ids:
            current_ids = map(revocations.latest_id, self._public_ids)
            self._public_ids = {public_id for public_id in current_ids if public_id not in revocations.revoked}
            if not self._public_ids:
                self._on_all_revoked()

    def stop(self) -> None:
        if self._link:
            self._link.poll_listeners.discard(self._look)
            self._link = None
