"""What work-groups add to lowering: shared operands, reductions across items, barriers, tensor cores, wide accesses."""
