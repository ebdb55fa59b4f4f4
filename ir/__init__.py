"""The translation core."""
