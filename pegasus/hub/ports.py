"""The architectures that can be imported and exported."""

from pegasus.hub import pegasus_port, t5_port
from pegasus.hub.port import Port

_ALL: tuple[Port, ...] = (pegasus_port, t5_port)
BY_MODEL_TYPE = {port.MODEL_TYPE: port for port in _ALL}
BY_MODEL_NAME = {port.MODEL_NAME: port for port in _ALL}
