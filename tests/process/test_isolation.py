import socket
import sys

from tests import support
from tests.users import WITHOUT_NAMESPACES, skip_without_namespaces

PROGRAM = """
import os, socket, sys, threading
from proberlib.process.isolation import isolate

def reaches(family, address):
    with socket.socket(family) as sock:
        return sock.connect_ex(address) == 0

def reached():
    return reaches(socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))), reaches(socket.AF_UNIX, "\\0" + sys.argv[2])

# This thread is about to leave, as one of `sh` may be.
threading.Timer(0.05, int).start()
uid, before, reason = os.geteuid(), reached(), isolate()
with socket.create_server(("127.0.0.1", 0)) as own:
    print(before, reached(), reaches(socket.AF_INET, own.getsockname()), os.geteuid() == uid, reason)
"""


def run_beside_two_servers(python, folder):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{folder}")
        unix.listen()
        done = support.command("/usr/bin/env", *python, "-c", PROGRAM, tcp.getsockname()[1], folder, cwd=folder)
    return done.stdout + done.stderr


def test_only_our_own_servers_can_be_reached(python, public_folder):
    skip_without_namespaces(python)
    assert run_beside_two_servers(python, public_folder) == "(True, True) (False, False) True True None\n"


def test_where_it_is_refused_nothing_changes(public_folder):
    skip_without_namespaces()
    said = run_beside_two_servers([*WITHOUT_NAMESPACES, sys.executable], public_folder)
    assert said == "(True, True) (True, True) True True unshare: Operation not permitted\n"
