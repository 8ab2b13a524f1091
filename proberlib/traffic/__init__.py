"""Connections and requests. Only sends."""
