"""What directives do: each stage gets real loops, a place, copies of its operands and the region it computes."""
