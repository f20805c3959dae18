"""NumPy client for Cuboid, the gRPC inference service for 3-D tensors.

with cuboid.Client("127.0.0.1:8001") as client:
    y = client.conv3d(x, w, strides=2)
"""

from ._async import AsyncClient
from ._channel import Tls
from ._client import Client, ModelInfo
from ._errors import (
    Cancelled,
    CuboidError,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from ._local import local
from ._profile import NodeProfile, Profile
from ._progress import Progress
from ._stream import Chunk, Stream
from ._tensors import GridAxis, TensorInfo

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Chunk",
    "Client",
    "CuboidError",
    "DeadlineExceeded",
    "GridAxis",
    "InvalidArgument",
    "ModelInfo",
    "NodeProfile",
    "NotFound",
    "Profile",
    "Progress",
    "ResourceExhausted",
    "Stream",
    "TensorInfo",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "local",
]
