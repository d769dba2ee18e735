"""What is computed: dtypes, index algebra, expressions, stages, the NumPy evaluator and gradients."""
