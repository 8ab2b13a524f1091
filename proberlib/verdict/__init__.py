"""What was observed, and the one function that decides what it means. Nothing here touches a server."""
