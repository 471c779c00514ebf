"""CSV and its kin, as columns of text."""
