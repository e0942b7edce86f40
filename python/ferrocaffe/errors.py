"""The exceptions of the engine. `caffe` has them too."""


class CaffeError(RuntimeError):
    """The base of them all."""


class ArgumentError(CaffeError, ValueError):
    """An argument, a setting or a value in a blob is out of range."""


class DefinitionError(CaffeError, ValueError):
    """A net's or a solver's definition makes no sense."""


class ShapeError(CaffeError, ValueError):
    """Shapes do not fit together, or exceed a limit."""


class FileError(CaffeError, OSError):
    """A file cannot be read, parsed or written."""


class DeviceError(CaffeError):
    """A GPU is missing, unusable or has failed."""


class OutOfMemoryError(CaffeError, MemoryError):
    """The memory of the host or of a GPU ran out. A smaller request may succeed."""


class StateError(CaffeError):
    """The call is not possible in the object's present state."""


class InternalError(CaffeError):
    """A fault in Ferrocaffe itself."""
