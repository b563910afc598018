from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from authsrv.guard import UnreachableError
from django_shop import revocations
from django_shop.models import Organization
from django_shop.revocations import own_login

UNAVAILABLE = "Connecting and disconnecting apps does not work just now. Try again in a minute."


@login_required
def mcp_login(request: HttpRequest) -> HttpResponse:
    """authsrv sends the browser here whenever an MCP client asks for access."""
    login = request.GET.get("login")
    user = request.user
    organizations = Organization.objects.filter(memberships__user=user).values("id", "name")
    try:
        if not organizations:
            return redirect(own_login.decline(login, "Join an organization first."))
        return redirect(own_login.complete(login, subject=user.pk, username=user.username, organizations=organizations))
    except UnreachableError:
        return HttpResponse(UNAVAILABLE, status=503)


@login_required
def home(request: HttpRequest) -> HttpResponse:
    try:
        apps = own_login.connected_apps(request.user.pk)
    except UnreachableError:
        apps = None
    return render(request, "home.html", {"memberships": request.user.memberships.all(), "apps": apps})


@require_POST
@login_required
def leave(request: HttpRequest, organization_id: int) -> HttpResponse:
    get_object_or_404(request.user.memberships, organization=organization_id).delete()
    revocations.send_pending()
    return redirect("/")


@require_POST
@login_required
def disconnect(request: HttpRequest, grant_id: str) -> HttpResponse:
    try:
        own_login.disconnect(request.user.pk, grant_id)
    except UnreachableError:
        return HttpResponse(UNAVAILABLE, status=503)
    return redirect("/")
