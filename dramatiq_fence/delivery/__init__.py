"""One delivery's life in a worker, from its claim to its ack."""
