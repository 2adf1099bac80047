"""The `aerial` training preset."""
