"""How one upstream is doing, as its calls and the monitor's probes have shown."""

import math

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp.health import Health, ServerState


class HealthRecord:
    def __init__(self) -> None:
        self.state = ServerState(why="It has not been tried yet.")
        self.has_served_a_call = False
        """Since its tools were last listed, or it last failed."""
        self.listed_at = -math.inf
        """When authsrv last tried to list its tools, in the clock's ticks."""
        self.own_tools: bytes | None = None
        """The JSON of the tools that it last listed to authsrv itself."""

    def note_call(self) -> None:
        self.has_served_a_call = True
        if self.state.health != "ready":
            self.note("ready")

    def note(self, health: Health, why: str = "") -> None:
        since = self.state.since if health == self.state.health else clock.now()
        self.state = ServerState(health, since, text.clean(why, 600))
        if health == "failing":
            self.has_served_a_call = False
