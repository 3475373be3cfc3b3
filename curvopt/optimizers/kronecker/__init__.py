"""Adam in the eigenbasis of a curvature factor for each side of each matrix."""
