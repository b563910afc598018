"""Telling authsrv of memberships that have ended, however long it is down."""

import logging
import os
import time

from django.conf import settings

from authsrv.guard import OwnLogin
from django_shop.models import PendingRevocation

own_login = OwnLogin(issuer=settings.ISSUER, provider="shop", secret=os.environ["APP_SECRET"])
log = logging.getLogger(__name__)


def send_pending() -> None:
    """It is harmless if two processes send the same one."""
    try:
        for pending in PendingRevocation.objects.all():
            own_login.revoke(subject=pending.user_id, organization=pending.organization_id)
            pending.delete()
    except Exception as error:
        log.warning("A revocation is kept for the next try: %s", error)


def keep_sending() -> None:
    while True:
        send_pending()
        time.sleep(1)
