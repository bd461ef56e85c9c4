"""What a job is and the rules that it follows. Nothing here does I/O, beyond the log."""
