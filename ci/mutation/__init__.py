"""Breaks the code that decides verdicts, in one small way at a time, and checks that a test notices."""
