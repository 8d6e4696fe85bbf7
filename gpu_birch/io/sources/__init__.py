"""Input sources: local files, directories, pipes and URLs."""
