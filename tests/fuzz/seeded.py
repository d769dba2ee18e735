from hypothesis import HealthCheck, settings


def seeded(count):
    """The same `count` examples on every run, with no clock and no files."""
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
