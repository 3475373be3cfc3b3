"""A quasi-Newton method whose step search runs across calls to `update`."""
