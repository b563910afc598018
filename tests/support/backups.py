"""Looking into a backup, as someone who has the secret key could."""

import json

from authsrv.server.core import root_key
from authsrv.server.manage.system import backup_format


def decrypted(path, settings):
    """All that it holds, as bytes."""
    header = backup_format.read_header(path)
    root = root_key.unwrap(header["root_key"], root_key.secret_key(settings), "backup")
    records = backup_format.read_records(path, root)
    return b"".join(
        json.dumps(fields, ensure_ascii=False).encode() + content for fields, content in [(header, b""), *records]
    )
