"""All that crosses between the parent and its workers."""
