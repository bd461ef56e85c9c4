"""Every reach into Dramatiq beyond its public hooks. tests/test_dramatiq_facts.py pins what these rely on."""
