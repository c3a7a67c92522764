"""The phases of a round. Each takes the components that it needs, and returns a record."""
