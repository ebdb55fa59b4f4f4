"""`milena demo`: the main job, shown step by step on a real broker and a real worker."""
