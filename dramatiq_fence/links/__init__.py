"""The three links, the chain that puts their stages in order, and the gate where Dramatiq enters it."""
