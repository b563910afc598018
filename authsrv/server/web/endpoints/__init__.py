"""Protocol endpoints. They are plain Starlette routes, which cost a fifth of a FastAPI route."""
