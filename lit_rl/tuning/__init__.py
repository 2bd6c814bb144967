"""Hyper-parameter search, by one of Optuna's samplers or by an agent whose steps are trials."""
