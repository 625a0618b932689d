"""From the workers' rings to batches, or to a replay."""
