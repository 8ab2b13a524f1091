"""Run a scenario directory, or a batch of them."""
