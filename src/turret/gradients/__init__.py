"""Summing, checking and transforming gradients: pure functions."""
