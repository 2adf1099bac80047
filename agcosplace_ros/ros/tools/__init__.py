"""Programs that drive or inspect the node."""
