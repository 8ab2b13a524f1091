"""Checks that a body decodes by its Content-Encoding."""

from __future__ import annotations

import zlib


def decoding_error(encoding: str, body: bytes) -> str | None:
    """None if it decodes to its end, or if we do not know the encoding."""
    if encoding in ("gzip", "x-gzip"):
        return _gzip_error(body)
    if encoding == "br":
        return _brotli_error(body)
    if encoding == "zstd":
        return _zstd_error(body)
    return None


_UNFINISHED = "the stream does not end"


def _gzip_error(body: bytes) -> str | None:
    decoder = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        decoder.decompress(body)
    except zlib.error as error:
        return str(error)
    return None if decoder.eof else _UNFINISHED


def _brotli_error(body: bytes) -> str | None:
    import brotli

    decoder = brotli.Decompressor()
    try:
        decoder.process(body)
    except brotli.error as error:
        return str(error)
    return None if decoder.is_finished() else _UNFINISHED


def _zstd_error(body: bytes) -> str | None:
    import zstandard

    decoder = zstandard.ZstdDecompressor().decompressobj()
    try:
        decoder.decompress(body)
    except zstandard.ZstdError as error:
        return str(error)
    return None if decoder.eof else _UNFINISHED
