"""The name of pycaffe's extension module, through which programs reach these classes."""

from . import *  # noqa: F403
from ._blob import BlobVec as BlobVec
