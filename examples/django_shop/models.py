from django.conf import settings
from django.db import models
from django.db.models.signals import post_delete
from django.dispatch import receiver


class Organization(models.Model):
    name = models.CharField(max_length=100)


class Membership(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    organization = models.ForeignKey(Organization, models.CASCADE, related_name="memberships")


class Order(models.Model):
    organization = models.ForeignKey(Organization, models.CASCADE)
    item = models.CharField(max_length=100)


class PendingRevocation(models.Model):
    """A membership that has ended, of which authsrv has yet to hear."""

    user_id = models.BigIntegerField()
    organization_id = models.BigIntegerField()


@receiver(post_delete, sender=Membership)
def note_ended_membership(instance: Membership, **_: object) -> None:
    """This runs in the transaction that deletes it, also when its user or its organization is deleted."""
    PendingRevocation.objects.create(user_id=instance.user_id, organization_id=instance.organization_id)
