"""A self-signed certificate for a server that lives as long as one run."""

from __future__ import annotations

import subprocess
from functools import cache

from proberlib.errors import ProberError

_REQUEST = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=prober -keyout -"


@cache
def throwaway_certificate() -> bytes:
    """The key and the certificate as one PEM file, which serves wherever either is asked for."""
    try:
        made = subprocess.run(["openssl", *_REQUEST.split()], stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise ProberError("a throwaway certificate needs the openssl command; install the openssl package") from None
    if made.returncode:
        raise ProberError(f"openssl could not make a certificate: {made.stderr.decode(errors='replace').strip()}")
    return made.stdout
