"""Make the database, with one user who belongs to two organizations."""

import secrets

import django
from django.core.management import call_command

django.setup()

from django.contrib.auth.models import User  # noqa: E402

from django_shop.models import Membership, Order, Organization  # noqa: E402

call_command("migrate", run_syncdb=True, verbosity=0)
password = secrets.token_urlsafe(12)
user, _ = User.objects.get_or_create(username="demo")
user.set_password(password)
user.save()
for name, item in (("Acme", "40 anvils"), ("Globex", "12 globes")):
    organization, _ = Organization.objects.get_or_create(name=name)
    Membership.objects.get_or_create(user=user, organization=organization)
    Order.objects.get_or_create(organization=organization, item=item)
print(f"Sign in as demo with the password {password}")
