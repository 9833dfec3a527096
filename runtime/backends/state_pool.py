"""How many slots the pool of recurrent states gets. A slot holds one sequence's state in every recurrent layer."""

from __future__ import annotations

from ..bundle.manifest import Geometry
from ..errors import EngineboxError

# One to run in, and a snapshot each for its prompt and its reply.
_WANTED_PER_SEQUENCE = 3
# So that a small batch, too, remembers several conversations.
_WANTED_BESIDES = 8
_FEWEST = 2


def slot_bytes(geometry: Geometry) -> int:
    return 4 * sum(geometry.state_sizes.values())


def state_slots(geometry: Geometry, max_num_seqs: int, share: int, room: int) -> int:
    """As many as are of use and fit in `share` bytes. The few that one sequence needs may take all of `room`."""
    size = slot_bytes(geometry)
    if size == 0:
        return 0
    if _FEWEST * size > room:
        raise EngineboxError(
            f"The recurrent layers need {_FEWEST * size / 2**20:.0f} MiB for one sequence's state, and "
            f"{max(room, 0) / 2**20:.0f} MiB is left. Lower --kv-cache-tokens if it is set, or export with --quantize."
        )
    return max(_FEWEST, min(_WANTED_PER_SEQUENCE * max_num_seqs + _WANTED_BESIDES, share // size))
