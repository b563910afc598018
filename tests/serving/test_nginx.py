"""The manual's nginx block, in front of a real server."""

import re

from tests.support import nginx
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, free_port
from tests.support.sdk import static_app
from tests.support.world import RESOURCE


async def test_a_long_state_passes_through_the_manuals_nginx(live, http):
    port = free_port()
    live.add_user("alice")
    live.add_resource(RESOURCE)
    live.serve(issuer=f"http://localhost:{port}", trusted_proxies="127.0.0.1")
    block = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/production.md").read_text(), re.DOTALL)[1]
    block = re.sub(r"ssl_certificate.*", "", block).replace("443 ssl", f"127.0.0.1:{port}")
    nginx.start(live, port, block.replace(":9000", f":{live.port}"))

    tokens = await static_app(live, http(), RESOURCE).connect(Person(http(), "alice", PASSWORD), state="s" * 4000)

    assert tokens["scope"] == "notes:read"
