"""ROC: momentum SGD, scaled by the radius of curvature."""
