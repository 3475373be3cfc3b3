"""`low_rank`: momentum, damped along the steepest few directions of each side.

Read `rule` for one leaf's update, and `subspaces` for how those directions are tracked.
`state` steps a whole tree.
"""
