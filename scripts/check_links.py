"""Checks libraries and commands of macOS and Windows, which cannot be tried where they are linked.

usage: check_links.py LINUX_LIBRARY FILE...

Each file may import only what the system has. A library must export the JNI functions that the one for Linux exports.
"""

import hashlib
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import lief

MACOS_LIBRARIES = re.compile(r"/usr/lib/lib(System\.B|iconv\.2|charset\.1)\.dylib")
WINDOWS_LIBRARIES = re.compile(r"(api-ms-win-.*|advapi32|bcryptprimitives|dbghelp|kernel32|ntdll|userenv|ws2_32)\.dll")

SIGNATURE_MAGIC = 0xFADE0CC0
DIRECTORY_MAGIC = 0xFADE0C02
SHA256 = 2


def jni_functions(binary: lief.Binary) -> set[str]:
    names = (str(function.name).lstrip("_") for function in binary.exported_functions)
    return {name for name in names if name.startswith(("Java_", "JNI_"))}


def is_signed(content: bytes, start: int) -> bool:
    """Whether the signature at this offset has the right hash of every page before it."""
    magic, _, _, _, offset = struct.unpack_from(">5I", content, start)
    directory = content[start + offset :]
    kind, _, _, _, hashes, _, _, _, limit, size, algorithm, _, page_bits = struct.unpack_from(">9I4B", directory)
    if (magic, kind, limit, size, algorithm) != (SIGNATURE_MAGIC, DIRECTORY_MAGIC, start, 32, SHA256):
        return False
    pages = (content[page : min(page + (1 << page_bits), limit)] for page in range(0, limit, 1 << page_bits))
    return directory.startswith(b"".join(hashlib.sha256(page).digest() for page in pages), hashes)


def macos_faults(binary: lief.MachO.Binary, path: Path) -> Iterator[str]:
    for library in binary.libraries:
        if library.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB and not MACOS_LIBRARIES.fullmatch(library.name):
            yield f"needs {library.name}"
    for binding in binary.bindings:
        if not binding.has_library:
            yield f"imports {binding.symbol.name} from no library"
    if binary.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64:
        if not binary.has_code_signature or not is_signed(path.read_bytes(), binary.code_signature.data_offset):
            yield "lacks the valid signature that Apple's processors need"


def faults(path: Path, wanted: set[str]) -> Iterator[str]:
    binary = lief.parse(path)
    if isinstance(binary, lief.MachO.Binary):
        yield from macos_faults(binary, path)
    elif isinstance(binary, lief.PE.Binary):
        yield from (f"needs {dll.name}" for dll in binary.imports if not WINDOWS_LIBRARIES.fullmatch(dll.name.lower()))
    else:
        yield "is neither for macOS nor for Windows"
        return
    if path.suffix in (".dylib", ".dll"):
        yield from (f"does not export {name}" for name in sorted(wanted - jni_functions(binary)))


def main() -> None:
    lief.logging.disable()
    model, *paths = map(Path, sys.argv[1:])
    wanted = jni_functions(lief.parse(model))
    if not wanted:
        sys.exit(f"{model} exports no JNI function")
    found = [f"{path} {fault}" for path in paths for fault in faults(path, wanted)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
