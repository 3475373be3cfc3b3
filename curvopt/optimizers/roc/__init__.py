"""ROC: momentum SGD, scaled by the radius of curvature.

`rule` has the equations. `by_norms` and `by_element` keep their state, and `builders`
adds the learning rate, the momentum and the weight decay.
"""
