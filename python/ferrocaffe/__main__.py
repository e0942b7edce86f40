"""The `ferrocaffe` command, which here also runs Python layers."""

import os
import signal
import sys
from pathlib import Path


def main() -> int:
    # Python's own handler would have to wait for the command to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Definitions name their layers' modules as they name their files.
    sys.path.append(os.getcwd())
    try:
        from . import _native

        program = Path(sys.argv[0]).stem
        return _native.run_command(sys.executable, [program] * _native.is_tool(program) + sys.argv[1:])
    except UnicodeEncodeError as error:
        sys.exit(f"ferrocaffe: the argument {error.object!r} is not UTF-8")
    except ValueError as error:
        sys.exit(f"ferrocaffe: {error}")


if __name__ == "__main__":
    sys.exit(main())
