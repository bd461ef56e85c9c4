"""Every reach into Dramatiq beyond its public hooks. The tests in tests/compat pin what these rely on."""
