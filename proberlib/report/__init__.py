"""Results as text, TAP, JUnit and HTML."""
