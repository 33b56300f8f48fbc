"""The loader's state in a `torch.distributed.checkpoint`."""

import json
from typing import Any


class LoaderState:
    """The loader as one of a checkpoint's stateful objects.

    Its state goes in as one string, because loading fills only the keys that a fresh state already has, and a
    cursor in a blend or a stream gains more.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def state_dict(self) -> dict[str, str]:
        return {"json": json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state_dict: dict[str, str]) -> None:
        self.loader.load_state_dict(json.loads(state_dict["json"]))
