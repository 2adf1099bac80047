"""The agcosplace command: one module for each subcommand."""
