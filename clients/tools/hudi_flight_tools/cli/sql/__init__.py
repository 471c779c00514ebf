"""`hudi-flight sql`: statements from an argument, a file or a prompt."""
