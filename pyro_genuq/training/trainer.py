"""Gradient descent for one method or an ensemble's members, with early stopping."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..infer.probing import depends_on_mode, evaluating
from ..methods import Method
from ..methods.together import Together
from ..seeding import rng_state, seeded, set_rng_state
from ..tensor_file import module_state
from .batches import Batch, Batches, Share
from .checkpoint import Stage
from .history import History
from .parallel import data_parallel
from .plan import Plan
from .schedules import Schedule
from .step import Loss, Step
from .team import ALONE, Team
from .weights import Average, Snapshot

_BLOW_UP = 30  # times the starting loss
_LATE = 60  # steps before a method's late parameters train, but at most a fifth of a run


@dataclass
class _Progress:
    """Where a fit stands in its three runs: the main one, a restart, and one in eval mode."""

    seed: int  # of the validation noise
    limit: float
    first_score: float
    best_score: float
    history: History = field(default_factory=History)
    run: int = 0
    start: int = 0  # the epochs before this run
    epochs: int = 0  # planned for this run
    finished: bool = False


class Trainer:
    """Trains members in step. They stop together, on the mean of their held-out scores."""

    def __init__(
        self, members: Sequence[Method], plan: Plan, schedule: Schedule, team: Team = ALONE
    ) -> None:
        self.members, self.plan, self.schedule, self.team = members, plan, schedule, team
        self.device = members[0].device
        self.shares: Sequence[Share] = ()  # of the step that is being taken
        self.module, self.losses = nn.ModuleList(members), Together(members)
        self.steps_per_epoch, examples = 0, [0] * len(members)
        self.complete = all(each.fixed for each in plan.train)  # and no target is missing
        for batches in zip(*plan.train, strict=False):  # bad data are found before any step
            for index, (_, y) in enumerate(batches):
                members[index].outputs.check_constants(y)
                examples[index] += len(y)
                self.complete = self.complete and not y.isnan().any()
            self.steps_per_epoch += 1
        if not self.steps_per_epoch:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        for member, count in zip(members, examples, strict=True):
            member.num_examples.fill_(count)
            member.set_spread(1.0)
        self.example = batches
        seed = team.first(int(torch.randint(2**31, ())))
        whole = [Share(batch, len(batch[0])) for batch in batches]
        first = team.first(self._score([whole], seed, ALONE))  # also builds waiting parameters
        team.share(self.module)
        if not any(p.requires_grad and p.numel() for p in self.module.parameters()):
            raise ValueError("Every parameter is frozen, so nothing can be trained. Unfreeze some.")
        if not math.isfinite(first):
            raise ValueError(
                "The network's output is NaN or infinite before any training. It is given "
                "normalised inputs, which can be negative: check it on those."
            )
        held = self._validate(seed) if plan.held else math.inf
        self.progress = _Progress(seed, _BLOW_UP * max(1, abs(first)), held, held)

    def train(
        self, epochs: int, rate: float, capped: bool, stage: Stage | None, hide_bar: bool | None
    ) -> History:
        """Go through the runs, from where a checkpoint left off if there is one."""
        self.stage, self.hide_bar = stage, hide_bar
        self.job = {
            "methods": [[type(m).__name__, m.settings(), str(m.net)] for m in self.members],
            "shapes": [list(p.shape) for p in self.members[0].parameters()],
            "schedule": [epochs, rate, self.steps_per_epoch, self.schedule.adaptive],
            "data": self.plan.fingerprint,
            "seed": stage and stage.checkpoint.seed,
        }
        saved = self._resume()
        now, history = self.progress, self.progress.history
        self.start, self.best = Snapshot(self.module), Snapshot(self.module)
        settle = self.schedule.adaptive and any(
            depends_on_mode(member.net, member.encode(x))
            for member, (x, _) in zip(self.members, self.example, strict=True)
        )
        reserved = epochs // 5 if self.team.first(settle) else 0
        now.epochs = now.epochs if saved else epochs - reserved
        while not now.finished:
            # By the last run, the spread has grown to cover the noise of dropout and of batch
            # statistics, which predictions do not have. So it trains the network as it is sampled.
            with torch.enable_grad(), evaluating(self.module) if now.run == 2 else nullcontext():
                self._run(rate / 3 if now.run == 2 else rate, saved)
            saved, now.start = {}, len(history.train)
            left, again = now.epochs - now.start, history.best_epoch * 5 // 4
            if history.diverged:
                now.finished = True
            elif now.run == 0 and left and again and (again <= left or not capped):
                # The best weights date from a high rate. A run that ends about then settles them.
                self.start.restore()
                now.run, now.epochs = 1, again
            elif now.run < 2 and reserved:
                now.run, now.epochs = 2, min(reserved, now.start)
            else:
                now.finished = True
            if now.finished:
                self._save({})
        return history

    def _run(self, rate: float, saved: dict[str, Tensor]) -> None:
        now, history = self.progress, self.progress.history
        optimizers = self.schedule.optimizers(
            [p for p in self.module.parameters() if p.requires_grad]
        )
        average = Average(self.module) if self.schedule.adaptive else None
        done, total = len(history.train) - now.start, now.epochs * self.steps_per_epoch
        if saved:
            self._unpack(saved, optimizers, average)
        loss: Loss = self._loss
        if self.team.size > 1:
            loss = data_parallel(loss, self.module, self.team, self.device)
        step = Step(loss, optimizers, average)
        late = [p for member in self.members for p in member.late_parameters()]
        delay = min(_LATE, total // 5) if self.schedule.adaptive and now.run < 2 else 0
        bar = tqdm(total=now.epochs, initial=done, unit="epoch", disable=self.hide_bar, leave=False)
        self.module.zero_grad()
        try:
            self._vouch(self.complete)
            for epoch in range(done, now.epochs):
                steps = range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch)
                rates = [rate * self.schedule.rate(index, total) for index in steps]
                history.train.append(self._epoch(step, rates, late, delay - steps.start))
                history.learning_rate.append(rates[-1])
                # Running statistics follow each process's own examples, and hardware may round.
                self.team.copy_first([*self.best.live, *(average.saved if average else ())])
                with average.applied() if average else nullcontext():
                    self._judge(last=epoch == now.epochs - 1)
                bar.set_postfix(
                    loss=f"{(history.validation or history.train)[-1]:.4f}", refresh=False
                )
                bar.update()
                if history.diverged or self._overfits():
                    break
                if self.stage and self.stage.is_due():
                    self._save(self._pack(optimizers, average))
        finally:
            self._vouch(False)
            bar.close()
            self.best.restore()
            self.module.zero_grad()

    def _vouch(self, complete: bool) -> None:
        for member in self.members:
            member.complete_targets = complete

    def _loss(self, batches: Sequence[Batch]) -> Tensor:
        """The sum over the members of their mean loss for an example, once the team averages."""
        factor = self.team.size * len(batches) / sum(share.whole for share in self.shares)
        return _counted(self.losses(batches), self.shares) * factor

    def _epoch(self, step: Step, rates: list[float], late: Sequence[Tensor], delay: int) -> float:
        total: Tensor | float = 0.0
        count, now = 0, self.progress
        steps = _in_step(self.plan.train, self.team)
        first = list(islice(steps, 1))  # draws the order from the stream that all processes share
        key = self.device, now.seed, len(now.history.train)
        with self.team.common_noise(*key):  # so that all read a stream that shuffles alike
            for index, self.shares in enumerate(chain(first, steps)):
                rate = rates[min(index, len(rates) - 1)]
                try:
                    with self.team.own_noise(*key, index):
                        batches = [share.batch for share in self.shares]
                        loss = step(batches, rate, late if index < delay else ())
                except torch.linalg.LinAlgError:  # the preconditioner met a gradient with NaN
                    return math.nan
                examples = sum(share.whole for share in self.shares)
                total, count = total + loss * (examples / len(self.shares)), count + examples
        return self.team.total(total) / self.team.size / max(1, count)

    def _judge(self, last: bool) -> None:
        """Record the epoch's outcome, and keep the weights if they are the best."""
        now, history, score = self.progress, self.progress.history, -math.inf
        if self.plan.held:
            score = self._validate(now.seed)
            history.validation.append(score)
        if not (history.train[-1] < now.limit and self.best.live_is_finite()):
            history.diverged = True
        elif score <= now.best_score or (last and self._ties(score)):
            now.best_score, history.best_epoch = min(score, now.best_score), len(history.train)
            self.best.take()

    def _ties(self, score: float) -> bool:
        """Whether a validation score is too near the best to tell the two apart.

        The weights at the end of the schedule are then the better bet, since they have settled.
        """
        now, method, points = self.progress, self.members[0], self.example[0][1][0].numel()
        gain = min(abs(now.best_score), now.first_score - now.best_score)
        slack = max(method.validation_tie * gain, method.validation_slack * points)
        return self.schedule.adaptive and score <= now.best_score + slack

    def _overfits(self) -> bool:
        """Whether the validation score has been rising for longer than it fell in this run.

        A lack of new records is not enough: a lucky early score can stand for most of a good run.
        """
        first, history = self.progress.start, self.progress.history
        best = max(first, history.best_epoch)
        since = history.validation[best:]
        if not self.schedule.adaptive or len(since) <= max(
            best - first, 10, 300 / self.steps_per_epoch
        ):
            return False
        recent = min(since[len(since) // 2 :])
        return recent > median(since[: len(since) // 2]) and not self._ties(recent)

    def _validate(self, seed: int) -> float:
        return self._score(_in_step(self.plan.held, self.team), seed, self.team)

    @torch.no_grad()
    def _score(self, steps: Iterable[Sequence[Share]], seed: int, team: Team) -> float:
        total: Tensor | float = 0.0
        count = 0
        # The same noise each time, so that scores differ only through the weights.
        with seeded(seed + team.rank, self.device), evaluating(self.module):
            for shares in steps:
                try:
                    total += _counted(self.losses([s.batch for s in shares]), shares).double()
                except torch.linalg.LinAlgError:  # a covariance from weights that have diverged
                    total = math.nan
                count += sum(share.whole for share in shares)
        if not count:
            raise ValueError("There are no validation batches. Check the DataLoader's drop_last.")
        return team.total(total) / count

    def _resume(self) -> dict[str, Tensor]:
        """Take the weights and the progress from a checkpoint, and return its other tensors."""
        if not (found := self.stage and self.stage.load(self.job)):
            return {}
        progress, tensors = found
        self.progress = replace(_Progress(**progress), history=History(**progress["history"]))
        self.module.load_state_dict(_under("state.", tensors))
        return tensors

    def _save(self, tensors: dict[str, Tensor]) -> None:
        if self.stage:
            state = module_state(self.module, "state.")
            self.stage.save(self.job, asdict(self.progress), state | tensors)

    def _copies(self, average: Average | None) -> dict[str, Tensor]:
        snapshots = {"start": self.start, "best": self.best, "average": average}
        return {
            f"{name}.{index}": tensor
            for name, snapshot in snapshots.items()
            for index, tensor in enumerate(snapshot.saved if snapshot else [])
        }

    def _pack(self, optimizers: list[Any], average: Average | None) -> dict[str, Tensor]:
        tensors = self._copies(average) | {"steps": torch.tensor(average.steps if average else 0)}
        for number, optimizer in enumerate(optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{key}": v for key, v in state.items()}
        return tensors | {f"rng.{k}": v for k, v in rng_state(self.device).items()}

    def _unpack(
        self, saved: dict[str, Tensor], optimizers: list[Any], average: Average | None
    ) -> None:
        for name, tensor in self._copies(average).items():
            tensor.copy_(saved[name])
        if average:
            average.steps = int(saved["steps"])
        for number, optimizer in enumerate(optimizers):
            states: dict[int, dict[str, Tensor]] = {}
            for name, value in _under(f"optimizer.{number}.", saved).items():
                index, key = name.split(".")
                states.setdefault(int(index), {})[key] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        set_rng_state(_under("rng.", saved), self.device)


def _in_step(batches: Sequence[Batches], team: Team) -> Iterator[Sequence[Share]]:
    """This process's share of each member's batch, step by step."""
    return zip(*(each.shares(team) for each in batches), strict=False)


def _counted(losses: Tensor, shares: Sequence[Share]) -> Tensor:
    """The sum of the members' losses, less those on stand-ins."""
    if all(share.counts for share in shares):
        return losses.sum()
    return torch.stack([loss * s.counts for loss, s in zip(losses, shares, strict=True)]).sum()


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
