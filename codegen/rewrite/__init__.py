"""Graph rewrites: each takes a graph and gives one that computes the same. `pipeline` has their order."""
