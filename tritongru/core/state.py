"""Everything that the process learns while it runs. `reset` forgets it all."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch


class State:
    def __init__(self) -> None:
        self.prepared: dict[Hashable, Any] = {}  # the `PreparedCall`s, under the keys that `prepare` makes
        self.planned: dict[Hashable, Any] = {}  # which of the `runners` serves each problem on a device
        self.runners: dict[Hashable, Any] = {}  # the kernels of each (device, variant, plan)

        # What has gone wrong.
        self.triton_failure = ""  # why no kernel can run in this process
        self.disabled: dict[Hashable, dict[str, str]] = {}  # for each (device, variant), why an engine is not used
        self.usable_sms: dict[torch.device, int] = {}  # where the driver has refused a cooperative launch
        self.clusters: dict[torch.device, tuple[int, ...]] = {}  # where the driver runs fewer than were planned for
        self.passing_failures: Counter[Hashable] = Counter()  # calls in a row that torch served, by (device, variant)
        self.unsaved: set[Hashable] = set()  # layers whose forward operator has run without saving values

        # Tuning.
        self.choices: dict[Path, Any] = {}  # the contents of each tuning file
        self.tuned: set[Hashable] = set()  # the keys for which tuning on first use has been tried

        self.said: set[Hashable] = set()  # the subjects of the messages that are given only once

    def reset(self) -> None:
        vars(self).update(vars(State()))

    def replan(self) -> None:
        """Call this after any change to what decides a plan, so that the next calls are prepared again."""
        self.prepared, self.planned = {}, {}

    def first_time(self, subject: Hashable) -> bool:
        new = subject not in self.said
        self.said.add(subject)
        return new


state = State()
