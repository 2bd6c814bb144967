"""Forecasting a signal on a graph, as an objective for hyper-parameter search."""
