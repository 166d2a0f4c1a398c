"""Saving and loading links, optimisers, iterators and trainers as .npz files; loading PyTorch's weights."""

from minilow.serializers.npz import load_npz, save_npz
from minilow.serializers.state_dicts import load_state_dict
from minilow.serializers.visitors import collect as collect
from minilow.serializers.visitors import is_loading as is_loading
from minilow.serializers.visitors import is_saving as is_saving
from minilow.serializers.visitors import is_stored as is_stored
from minilow.serializers.visitors import serialize_count as serialize_count
from minilow.serializers.visitors import serialize_json as serialize_json
from minilow.serializers.visitors import serialize_per_process as serialize_per_process

__all__ = ["load_npz", "load_state_dict", "save_npz"]
