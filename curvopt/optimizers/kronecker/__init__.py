"""`kronecker`: SOAP, which is Adam in the eigenbases of two factors for each matrix.

Read `rule` for the equations of one leaf, and `step` for when each applies. `blocks`
cuts wide factors up, `eigenbases` decomposes them, and `stacks` keeps the state.
"""
