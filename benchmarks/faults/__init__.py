"""Black-box fault drills. docs/faults.md has the method and the results."""
