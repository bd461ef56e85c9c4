"""The fault drills and the storm. The tests run them small, and `make faults` runs them whole."""
