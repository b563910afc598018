"""A Django app with its own users and organizations, which serves MCP beside its pages.

authsrv provider add shop --app http://localhost:8000/mcp-login
authsrv resource add http://localhost:8000/mcp --sign-in shop
python -m django_shop
APP_SECRET=... uvicorn django_shop.asgi:app --port 8000
"""

import os

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "django_shop.settings")
