"""The worker's side: one loop, and the requests that it serves."""
