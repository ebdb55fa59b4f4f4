"""Calling providers: the HTTP client, and `milena probe`, which uses it."""
