"""How records reach the store: the compare-and-set loop, batching, and the journal."""
