"""The operation `variety`: requests, replies and clients that are each ordinary, and each unlike the others."""
