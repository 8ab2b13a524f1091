"""The version of nginx that brought each of its newer directives and variables, from nginx's change log."""

from __future__ import annotations

import re

_SINCE = {
    r"(\w+_)?socket_(snd|rcv)buf|xml_external_entities": "1.31.3",
    r"ssl_sigalgs": "1.31.2",
    r"tunnel_\w+|least_time|proxy_ssl_alpn": "1.31.0",
    r"max_headers": "1.29.8",
    r"ssl_ech_\w+": "1.29.4",
    r"add_(header|trailer)_inherit|(is_)?request_port|ssl_(client_)?sigalg": "1.29.3",
    r"ssl_certificate_compression": "1.29.1",
    r"early_hints": "1.29.0",
    r"(\w+_)?ssl_certificate_cache|ssl_object_cache_inheritable|keepalive_min_timeout": "1.27.4",
    r"proxy_pass_trailers": "1.27.2",
    r"pass": "1.25.5",
    r"http2": "1.25.1",
    r"http3(_\w+)?|quic_\w+": "1.25.0",
    r"proxy_protocol_tlv_\w+": "1.23.2",
    r"ssl_curve": "1.21.5",
    r"proxy_half_close|ssl_alpn(_protocol)?|mp4_start_key_frame": "1.21.4",
    r"max_errors": "1.21.0",
    r"keepalive_time|connection_time": "1.19.10",
    r"(\w+_)?ssl_conf_command|ssl_reject_handshake|proxy_smtp_auth": "1.19.4",
    r"proxy_cookie_flags|userid_flags": "1.19.3",
    r"ssl_ocsp(_\w+)?": "1.19.0",
    r"auth_delay": "1.17.10",
    r"limit_conn_dry_run|proxy_protocol_server_(addr|port)": "1.17.6",
    r"limit_req_dry_run": "1.17.1",
    r"\w+_socket_keepalive": "1.15.6",
    r"ssl_early_data": "1.15.3",
}
# The parts of nginx that a build has only if it asks for them.
_OPTIONS = {
    r"http3(_\w+)?|quic_\w+": "http_v3_module",
    r"http2(_\w+)?|grpc_\w+": "http_v2_module",
    r"slice(_range)?": "http_slice_module",
    r"dav_(methods|access)|create_full_put_path": "http_dav_module",
    r"mp4(_\w+)?": "http_mp4_module",
    r"flv": "http_flv_module",
    r"set_real_ip_from|real_ip_\w+": "http_realip_module",
    r"auth_request(_set)?": "http_auth_request_module",
    r"sub_filter\w*": "http_sub_module",
    r"gzip_static": "http_gzip_static_module",
    r"gunzip\w*": "http_gunzip_module",
    r"secure_link\w*": "http_secure_link_module",
    r"stub_status": "http_stub_status_module",
    r"add_(before|after)_body": "http_addition_module",
    r"ssl_(certificate|certificate_key|protocols|ciphers|session_\w+)": "http_ssl_module",
}
REMOVED = {"ssl": "1.25.1"}


def first_with(name: str) -> str | None:
    return _look_up(name, _SINCE)


def option_for(name: str) -> str | None:
    """Such as "with-http_v3_module"."""
    module = _look_up(name, _OPTIONS)
    return module and f"with-{module}"


def _look_up(name: str, table: dict[str, str]) -> str | None:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)
