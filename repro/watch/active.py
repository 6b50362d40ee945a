"""``repro.active``: the guards and audits that are on, also those that no variable holds any more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from repro import display
from repro.watch.watcher import Watcher, switched_on


class Active(Sequence[Watcher], display.Displayed):
    """Those that were on when it was made: the guards and then the audits, each from the oldest."""

    def __init__(self) -> None:
        self._all = switched_on()

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def remove(self) -> None:
        """Turn them all off."""
        for each in reversed(self):
            each.remove()

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no guard or audit is on"

    def _display(self) -> Iterator[display.Html]:
        if not any(each.active for each in self):
            yield display.verdict("No guard or audit is on." if not self else "These are off now.", "muted")
        else:
            how = "`repro.active().remove()` turns them all off, and `repro.active()[0].remove()` the first."
            yield display.verdict(f"Guards and audits on: {sum(x.active for x in self)}.", "plain", how)
        yield display.table(("index", "what", "state"), [(i, x.call, x.status) for i, x in enumerate(self)])


def active() -> Active:
    """The guards and audits that are on. ``active().remove()`` turns them all off."""
    return Active()
