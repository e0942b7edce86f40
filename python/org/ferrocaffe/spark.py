"""PySpark finds the stages of a saved pipeline by importing the names of their Java classes."""

from ferrocaffe.spark import CaffeEstimator, CaffeModel

__all__ = ["CaffeEstimator", "CaffeModel"]
