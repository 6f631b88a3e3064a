"""What a router serves at --http: the page, the commands that it posts, and metrics."""
