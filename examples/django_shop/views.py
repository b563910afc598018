import os

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from authsrv.guard import OwnLogin
from django_shop.models import Organization

own_login = OwnLogin(issuer=settings.ISSUER, provider="shop", secret=os.environ["APP_SECRET"])


@login_required
def mcp_login(request: HttpRequest) -> HttpResponse:
    """authsrv sends the browser here whenever an MCP client asks for access."""
    login = request.GET.get("login")
    user = request.user
    organizations = Organization.objects.filter(memberships__user=user).values("id", "name")
    if not organizations:
        return redirect(own_login.decline(login, "Join an organization first."))
    return redirect(own_login.complete(login, subject=user.pk, username=user.username, organizations=organizations))


@login_required
def home(request: HttpRequest) -> HttpResponse:
    context = {"memberships": request.user.memberships.all(), "apps": own_login.connected_apps(request.user.pk)}
    return render(request, "home.html", context)


@require_POST
@login_required
def leave(request: HttpRequest, organization_id: int) -> HttpResponse:
    get_object_or_404(request.user.memberships, organization=organization_id).delete()
    own_login.revoke(subject=request.user.pk, organization=organization_id)
    return redirect("/")


@require_POST
@login_required
def disconnect(request: HttpRequest, grant_id: str) -> HttpResponse:
    own_login.disconnect(request.user.pk, grant_id)
    return redirect("/")
