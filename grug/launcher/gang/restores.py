"""Gets every rank to restore the same checkpoint: the newest that all of them can read."""

from grug.checkpoint.catalog import Checkpoint
from grug.errors import RunFailed
from grug.launcher.gang.context import Context
from grug.protocol import Offer, WantCheckpoint


class Restores:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._answers: dict[int, WantCheckpoint] = {}
        self._offered: Checkpoint | None = None
        self._offered_source = False
        self.done = False
        self.resumed_from: int | None = None

    def hear(self, rank: int, answer: WantCheckpoint) -> None:
        self._answers[rank] = answer
        if len(self._answers) < self._context.config.cluster.world_size:
            return
        answers, self._answers = self._answers.values(), {}
        damage = next((answer.damage for answer in answers if answer.damage), None)
        if self._offered_source:
            if damage is not None:
                raise RunFailed(f"the checkpoint of run.init_from is damaged: {damage}")
            self._begin(None)
            return
        if self._offered is not None:
            if damage is None:
                self._begin(self._offered.step)
                return
            self._context.shelf.condemn(self._offered, damage)
        self._offer_next()

    def owing(self) -> set[int]:
        return set(range(self._context.config.cluster.world_size)) - set(self._answers)

    def _offer_next(self) -> None:
        context = self._context
        self._offered = context.shelf.newest
        if self._offered is not None:
            context.send(Offer(self._offered.step, context.directory.url, self._offered.key))
            return
        if damaged := [checkpoint for checkpoint in context.shelf.checkpoints if checkpoint.damage]:
            listing = "".join(f"\n  {context.directory.store.path(each.key)}: {each.damage}" for each in damaged)
            raise RunFailed(
                f"the run has checkpoints, and none can be read:{listing}\nRepair one and delete its "
                "_grug/damaged.json, or choose another run.dir to start again from step 0."
            )
        if context.source is None:
            self._begin(None)
            return
        self._offered_source = True
        context.display.say(f"starting from the state in {context.source.path}")
        context.send(Offer(0, context.source.directory.url, context.source.checkpoint.key))

    def _begin(self, resumed_from: int | None) -> None:
        context = self._context
        self.done, self.resumed_from = True, resumed_from
        context.record("began", resumed_from=resumed_from)
        if resumed_from is not None:
            complete = resumed_from >= context.config.run.steps
            context.display.say(f"resumed from step {resumed_from}" + "; raise run.steps to train further" * complete)
        context.send(Offer(resumed_from or 0))
