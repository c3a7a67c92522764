"""Random numbers, units, state, records and plug-in loading, shared by all packages."""
