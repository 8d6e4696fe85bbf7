"""Host-side code: summaries, sequential decisions, backends and the k-means solver."""
