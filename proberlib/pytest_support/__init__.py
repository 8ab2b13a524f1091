"""The work behind the pytest plugin, imported only by a run that uses it."""
