"""Saying what is wrong with a server's TLS certificate."""

import ssl

# OpenSSL's X509_V_ERR_* codes.
_UNTRUSTED = (2, 18, 19, 20, 21)
_STRICT_CHECKS = (79, *range(81, 95))


def remedy(error: BaseException, ca_option: str) -> str:
    """What to do if `error` was caused by a certificate that failed verification, or else an empty string.

    `ca_option` names the setting with which a private certificate authority is trusted.
    """
    cause: BaseException | None = error
    while cause and not hasattr(cause, "verify_code"):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return ""
    fault = f"Its TLS certificate was refused: {cause.verify_message.rstrip('.')}."
    if cause.verify_code in _UNTRUSTED:
        return (
            f"{fault} Have it send its whole chain. To trust a private CA or a self-signed certificate, "
            f"set {ca_option} to that certificate's file."
        )
    if cause.verify_code in _STRICT_CHECKS:
        return (
            f"{fault} From 3.13 on, Python holds certificates to RFC 5280. Issue them again: a CA's needs critical "
            "basicConstraints and keyUsage=keyCertSign, and the server's an authorityKeyIdentifier."
        )
    return f"{fault} Correct the certificate, or the URL."
