"""Shared passes that fit the IR to a target. Each depends only on what came before in the conversation,
so turn N+1 translates to turn N plus a suffix."""
