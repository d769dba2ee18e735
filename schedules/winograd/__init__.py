"""Winograd's minimal filtering, for `precision="fast"`: the rewrite, and the sketches that choose and schedule it."""
