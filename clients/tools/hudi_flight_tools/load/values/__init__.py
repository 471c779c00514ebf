"""Text to typed values, a column at a time. Each step reads all or raises `MisfitError`."""
