"""Test::Nginx files: their blocks become workloads, and each block gets a verdict."""
