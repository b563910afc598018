from tests.tools.conftest import intern, learned, server, token  # noqa: F401
