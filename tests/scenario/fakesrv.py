"""A fake upstream with the command line of fakesrv. It answers each HTTP request with its script's text."""

import json
import os
import socket
import sys
from pathlib import Path

options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
script = Path(options["-script"]).read_bytes().removesuffix(b"\n")
if script == b"refuse":
    Path(options["-errfile"]).write_text("bad script\n")
    sys.exit(2)

host, _, port = options["-listen"].partition(":")
with socket.create_server((host, int(port))) as listener, open(options["-journal"], "w", buffering=1) as journal:
    print(json.dumps({"ev": "listen", "pid": os.getpid()}, separators=(",", ":")), file=journal)
    Path(options["-portfile"]).write_text(f"{listener.getsockname()[1]}\n")
    while True:
        with listener.accept()[0] as client:
            print('{"ev":"accept"}', file=journal)
            if client.recv(4096):
                client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + script)
