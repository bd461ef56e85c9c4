"""The three links, and the chain that puts them around the broker's other middleware."""
