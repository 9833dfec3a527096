"""How many slots the pool of recurrent states gets. A slot holds one sequence's state in every recurrent layer."""

from __future__ import annotations

from ..bundle.manifest import Geometry
from ..errors import EngineboxError
from ..options import FEWEST_STATE_SLOTS, EngineOptions

# One to run in, and a snapshot each for its prompt and its reply.
_WANTED_PER_SEQUENCE = 3
# So that a small batch, too, remembers several conversations.
_WANTED_BESIDES = 8


def slot_bytes(geometry: Geometry) -> int:
    return 4 * sum(geometry.state_sizes.values())


def state_slots(geometry: Geometry, options: EngineOptions, share: int, room: int) -> int:
    """As many as are of use and fit in `share` bytes. Those that are asked for or needed may take all of `room`."""
    size = slot_bytes(geometry)
    if size == 0:
        return 0
    needed = options.state_slots or FEWEST_STATE_SLOTS
    if needed * size > room:
        raise EngineboxError(
            f"{needed} slots of recurrent state need {needed * size / 2**20:.0f} MiB, and "
            f"{max(room, 0) / 2**20:.0f} MiB is left. Lower --state-slots or --kv-cache-tokens if either is set, "
            "or export with --quantize."
        )
    of_use = _WANTED_PER_SEQUENCE * options.max_num_seqs + _WANTED_BESIDES
    return options.state_slots or max(needed, min(of_use, share // size))
