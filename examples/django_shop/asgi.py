from django.conf import settings
from django.core.asgi import get_asgi_application
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, caller

pages = get_asgi_application()

from django_shop.models import Order  # noqa: E402

mcp = MCPServer("shop")


@mcp.tool()
async def list_orders() -> list[str]:
    """List the orders of the organization that this connection is for."""
    return [order.item async for order in Order.objects.filter(organization=caller().organization)]


site = mcp.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False))
site.mount("/", pages)
app = Guard(site, issuer=settings.ISSUER, resource=settings.RESOURCE, other_paths="pass")
