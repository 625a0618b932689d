"""The replay's files, and the structures in them."""
