"""Writing frozen models for other tools, and reading theirs."""
