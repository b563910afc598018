"""Limiting a process with Seatbelt, on macOS. Its rules can deny as well as allow, and the last that matches wins."""

import json
import os
from collections.abc import Iterator

import nono_py

from authsrv.proxy.confinement import paths
from authsrv.proxy.confinement.spec import COMPANION_SUFFIX, USER_ID, Spec, escape, for_any_user

_NAME_LOOKUPS = "/private/var/run/mDNSResponder"


def restrict(spec: Spec) -> None:
    """nono's own rules deny all files, and other processes' signals and details. They leave the network open."""
    capabilities = nono_py.CapabilitySet()
    for rule in rules(spec):
        capabilities.platform_rule(rule)
    try:
        nono_py.apply(capabilities)
    except RuntimeError as error:
        raise OSError(f"Seatbelt cannot be applied: {error}") from None


def rules(spec: Spec) -> Iterator[str]:
    # As on Linux, a process may learn that a file exists. Programs follow links and search PATH that way.
    yield "(allow file-read-metadata)"
    yield '(deny sysctl-read (sysctl-name-prefix "kern.procargs"))'  # Other processes' arguments and environments.
    yield "(deny network-outbound (remote unix-socket))"
    yield f"(allow network-outbound (literal {_quoted(_NAME_LOOKUPS)}))"
    for permission in spec.permissions:
        exceptions = "".join(f" (require-not {_exception(path)})" for path in permission.exceptions)
        where = f"(require-all (subpath {_quoted(permission.path)}){exceptions})"
        yield f"(allow file-read* file-map-executable {where})"
        if permission.access != "read":
            yield f"(allow file-write* {where})"
        if permission.access == "full":
            yield f"(allow network-outbound file-ioctl {where})"
    for folder in spec.listable:
        yield f"(allow file-read-data (literal {_quoted(folder)}))"
    for file in spec.data_files:
        yield f"(allow file-read* file-write* (regex {_quoted(f'^{escape(file)}{COMPANION_SUFFIX}?$')}))"
    # Rules go by path, so an exception would come to light if a folder above it were renamed.
    exceptions_of_writable = (path for one in spec.permissions if one.access != "read" for path in one.exceptions)
    above = {folder for path in exceptions_of_writable for folder in paths.with_parents(os.path.dirname(path))}
    for folder in sorted(above - {"/"}):
        yield f"(deny file-write-unlink (literal {_quoted(folder)}))"


def _exception(path: str) -> str:
    return f"(regex {_quoted('^' + for_any_user(path))})" if USER_ID in path else f"(subpath {_quoted(path)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
