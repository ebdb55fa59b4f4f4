"""What the formats share for reading and writing JSON. No format imports another."""
