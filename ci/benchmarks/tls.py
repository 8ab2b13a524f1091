"""What TLS and HTTP/2 add to a default hunt."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from proberlib.conf.certificate import KeyType, throwaway_certificate
from tests import support

from .figure import Figure
from .runs import hunt, medians

KEYS = {"a P-256": KeyType.EC, "an RSA-2048": KeyType.RSA}


def _tls_conf(folder: Path, key_type: KeyType) -> Path:
    pem, conf = folder / f"{key_type.value}.pem", folder / f"{key_type.value}.conf"
    pem.write_bytes(throwaway_certificate(key_type))
    server = f"ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_protocols TLSv1.2 TLSv1.3;"
    conf.write_text(support.conf("leak none;", listen="ssl http2", server=server))
    return conf


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (plain_conf := folder / "plain.conf").write_text(support.conf("leak none;"))
        confs = [plain_conf, *(_tls_conf(folder, key_type) for key_type in KEYS.values())]
        plain, *over_tls = medians(*(partial(hunt, conf, status=0) for conf in confs), rounds=5)
    for key, took in zip(KEYS, over_tls, strict=True):
        name = f"a default hunt over TLS and HTTP/2 with {key} key, against plain"
        yield Figure(name, f"{took / plain:.2f}x ({took:.1f} s against {plain:.1f} s)", "at most 2x", took <= 2 * plain)
