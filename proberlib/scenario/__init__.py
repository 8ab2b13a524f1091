"""Run a scenario directory, or a suite of them."""
