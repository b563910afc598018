import threading

from django.conf import settings
from django.core.asgi import get_asgi_application
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, caller

pages = get_asgi_application()

from django_shop import revocations  # noqa: E402
from django_shop.models import Order  # noqa: E402

threading.Thread(target=revocations.keep_sending, daemon=True).start()

mcp = MCPServer("shop")


@mcp.tool()
async def list_orders() -> list[str]:
    """List the orders of the organization that this connection is for."""
    # The membership is checked too, since authsrv cannot end a grant while it is down.
    orders = Order.objects.filter(
        organization=caller().organization, organization__memberships__user=caller().external_id
    )
    return [order.item async for order in orders]


site = mcp.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False))
site.mount("/", pages)
app = Guard(site, issuer=settings.ISSUER, resource=settings.RESOURCE, other_paths="pass")
