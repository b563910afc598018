from django.contrib.auth.views import LoginView
from django.urls import path

from django_shop import views

urlpatterns = [
    path("", views.home),
    path("login", LoginView.as_view(template_name="login.html")),
    path("mcp-login", views.mcp_login),
    path("leave/<int:organization_id>", views.leave),
    path("disconnect/<slug:grant_id>", views.disconnect),
]
