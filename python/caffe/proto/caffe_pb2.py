"""The messages of the engine's own schema, which has the forks' fields too, as `protoc` would define them."""

from typing import TYPE_CHECKING, Any

# Programs reach `text_format` as an attribute of `google.protobuf`, and count on caffe to have imported it.
from google.protobuf import descriptor_pool, text_format  # noqa: F401
from google.protobuf.internal import builder

from ferrocaffe import _native

# Other packages put a caffe.proto of their own into the default pool.
_POOL = descriptor_pool.DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(_native.schema())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
