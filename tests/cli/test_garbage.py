"""A command's own memory does not grow with the replies that it has dropped."""

import gc
import os
import weakref

from proberlib.cli import main


class Knot:
    """Only the collector can free it. In a hunt, such an object may hold a reply of megabytes."""

    def __init__(self):
        self.itself = self


def test_a_command_collects_its_garbage_as_it_goes(monkeypatch):
    def count_those_left(words):
        alive = weakref.WeakSet()
        for _ in range(20_000):
            alive.add(Knot())
        return len(alive)

    monkeypatch.setattr(main, "_dispatch", count_those_left)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(os, "putenv", lambda name, value: None)
    assert main.main() < 10_000
