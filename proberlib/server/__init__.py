"""Find, configure, boot, wait for and stop nginx."""
