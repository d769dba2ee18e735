"""From planned stages to loop nests, and from those to the loop IR."""
