"""Losses: their codes, the report, the sweep that finds them and the policy that judges them."""
