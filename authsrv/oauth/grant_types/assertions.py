"""The JWT bearer grant (RFC 7523 §2.1), which two kinds of assertion share."""

from sqlalchemy.orm import Session

from authsrv.core.db.models import Client
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import id_jag, workload
from authsrv.oauth.grant_types.redemption import Redemption


def find(db: Session, call: Call, client: Client) -> Redemption:
    finder = id_jag.find if isinstance(call.assertion, id_jag.Vouched) else workload.find
    return finder(db, call, client)
