"""Retraining: prepare the data, pseudo-label, train on Ray, evaluate, register and promote."""
