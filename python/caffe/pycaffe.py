"""The name of the module in which pycaffe has its nets and solvers."""

from . import *  # noqa: F403
