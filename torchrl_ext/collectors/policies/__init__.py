"""How a worker runs its policy."""
