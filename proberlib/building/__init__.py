"""From a module's folder to files that a given nginx loads."""
