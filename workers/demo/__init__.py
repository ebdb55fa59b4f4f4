"""`milena demo`: a tour of the main job on a real broker and a real worker."""
