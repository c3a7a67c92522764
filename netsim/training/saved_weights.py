"""Reading `model.initial`, in the layouts that common training code passes to `torch.save`."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netsim.errors import InputError
from netsim.training.state import find_non_finite_tensor

# Checkpoints often hold their arguments and scores. Unpickling these types executes no code.
_SAFE_TYPES: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]
_PREFERRED_KEYS = ("state_dict", "model_state_dict", "model", "net")
_MAX_DEPTH = 3


def load_model(model: nn.Module, path: str, key: str = "model.initial") -> None:
    """Load the weights at `path` without executing code from it. Errors name `key`."""
    try:
        with torch.serialization.safe_globals(_SAFE_TYPES):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many exception types for a corrupt file
        raise InputError(
            f"{key}: {path} is corrupt, or contains more than a state dict of tensors "
            f"({type(error).__name__}). Save a model with torch.save(model.state_dict(), path)."
        ) from error
    if not (candidates := dict(_iter_state_dicts(contents, ()))):
        raise InputError(f"{key}: {path} is not a state dict of tensors, and contains none")
    expected = model.state_dict()
    # A PLIF layer starts from `model.leak` if the file comes from other neurons or from an ANN.
    leaks = {name: value for name, value in expected.items() if name.endswith("leak_logit")}
    names = [name for name, _ in model.named_parameters() if name not in leaks]
    matches = {
        (*location, prefix): {
            k.removeprefix(prefix): v for k, v in found.items() if k.startswith(prefix)
        }
        for location, found in candidates.items()
        for prefix in _find_prefixes(found, names)
    }
    preferred = {at: found for at, found in matches.items() if at[0] in _PREFERRED_KEYS}
    if len(matches := preferred or matches) > 1:
        locations = ", ".join(repr("/".join(filter(None, location))) for location in matches)
        raise InputError(f"{key}: {path} contains several matching models: {locations}. Save one.")
    try:
        model.load_state_dict(leaks | next(iter((matches or candidates).values())))
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1:2]).strip()[:300]
        raise InputError(f"{key}: {path} does not match the model. {cause}") from error
    if name := find_non_finite_tensor(model):
        raise InputError(f"{key}: {name} in {path} is not finite")


def _iter_state_dicts(
    node: Any, location: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """Yield the tensors of each nested mapping, without the names that `torch.compile` inserts."""
    if not isinstance(node, Mapping) or len(location) > _MAX_DEPTH:
        return
    tensors = {
        str(k).replace("_orig_mod.", ""): v for k, v in node.items() if isinstance(v, Tensor)
    }
    if tensors:
        yield location, tensors
    for name, child in node.items():
        yield from _iter_state_dicts(child, (*location, str(name)))


def _find_prefixes(state_dict: Mapping[str, Tensor], names: list[str]) -> list[str]:
    """Return each prefix, such as DataParallel's "module.", under which all `names` exist."""
    prefixes = [k.removesuffix(names[0]) for k in state_dict if f".{k}".endswith(f".{names[0]}")]
    valid = [prefix for prefix in prefixes if all(prefix + name in state_dict for name in names)]
    return [""] if "" in valid else valid
