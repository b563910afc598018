"""Upstreams that speak stdio. The proxy starts them as child processes, and serves them as Streamable HTTP.

A request goes from `bridge`, by way of `children`, to a `child`, its `calls` and its `process`.
The answer leaves by an `outbox`.

The SDK's stdio transport is not used: it reads lines of any length, tells no exit status, and leaves the rest of a
process group running when its leader exits by itself.
"""
