"""Ferrocaffe, a Caffe-compatible deep-learning engine."""
