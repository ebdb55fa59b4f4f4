"""A live check of a provider: does it take what Milena writes, and does Milena read what it answers?"""
