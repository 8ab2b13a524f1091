"""What fills a process, from one look at it. Only reads. It needs numpy, so others import it late."""
