"""Batched inference: one process holds the policy, and acts for whichever workers are waiting."""
