"""Confining the process of a stdio server, so that it reaches only its own user's files.

In the proxy, `arguments` and `programs` find the paths that a command needs, and `policy` decides what it may do with
each. `confiner` hands that, as a `spec`, to the `launcher`, which is a process of its own.

On Linux the launcher applies `landlock` and `syscalls`, starts the program, and stays as its `supervisor`. On macOS it
applies `seatbelt` and becomes the program. The proxy imports none of those, nor their libraries.
"""
