"""The work behind the pytest plugin. A run that does not use it imports only `declared`."""
