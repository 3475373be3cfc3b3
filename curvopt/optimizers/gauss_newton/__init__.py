"""Levenberg–Marquardt with geodesic acceleration."""
