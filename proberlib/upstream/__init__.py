"""The fake upstream: a server for nginx to pass requests to, which misbehaves on cue. Only serves."""
