"""JSON Lines, and objects in an array or one after another."""
