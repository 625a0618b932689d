"""The parent's side: workers, rows, weights and statistics."""
