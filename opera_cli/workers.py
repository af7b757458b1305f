"""Share a job's batches among the processes that torchrun or accelerate has started."""

import os
import time
from collections.abc import Callable, Iterable, Iterator


def process_count() -> int:
    # Some clusters set WORLD_SIZE for every process; only a launcher sets LOCAL_RANK.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


class Workers:
    """Counters that all processes share. With no collective calls, a quick process never waits for a slow one."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self.count = process_count()
        store, rank, _ = next(dist.rendezvous("env://")) if self.count > 1 else (dist.HashStore(), 0, 1)
        # The launcher's store outlives the processes that it restarts.
        self._store = dist.PrefixStore(f"opera/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.leads = rank == 0

    def add(self, counter: str, amount: int = 0) -> int:
        return self._store.add(counter, amount)

    def share[T](self, items: Iterable[T]) -> Iterator[T]:
        """Of the same items in every process, those that this one is first to ask for."""
        ticket = self.add("tickets", 1)
        for number, item in enumerate(items, 1):
            if number == ticket:
                yield item
                ticket = self.add("tickets", 1)

    def meet(self, place: str, *, wait: bool = True, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Arrive, and wait for the others. Polling, unlike a barrier, has no time limit and hears Ctrl-C."""
        self.add(place, 1)
        while wait and self.add(place) < self.count:
            meanwhile()
            time.sleep(0.05)
