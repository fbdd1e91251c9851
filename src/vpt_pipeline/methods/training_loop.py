"""The gradient descent loop of VPT and the baselines, with checkpoint selection on the validation examples."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from vpt_pipeline.errors import VptError
from vpt_pipeline.progress import create_progress_bar

ValidationOutput = tuple[Tensor, Tensor]  # logits [examples, classes] and targets [examples]


@dataclass(frozen=True)
class ForwardResult[State]:
    """One batch's loss under the current parameters, with callbacks that are run only at evaluated steps."""

    loss: Tensor
    validate: Callable[[], ValidationOutput | None]  # returns None if there are no validation examples
    copy_state: Callable[[], State]  # returns a snapshot that later updates do not change


class BestStepTracker[State]:
    """Keeps the state of the step with the highest validation accuracy, with ties broken by the lowest loss.

    Without validation examples it keeps the last step's.
    """

    best_state: State

    def __init__(self, patience: int | None) -> None:
        self.patience = patience
        self.history: list[dict[str, float]] = []
        self.best_score = (-1.0, 0.0)  # validation accuracy and negated loss, compared in that order
        self._evaluations_since_best = 0

    @property
    def should_stop(self) -> bool:
        """Whether `patience` evaluations have passed without an improvement."""
        return self.patience is not None and self._evaluations_since_best >= self.patience

    def record_step(self, step: int, result: ForwardResult[State]) -> None:
        """Append the step's metrics to `history`, and copy its state if it is the best so far."""
        train_loss = result.loss.item()
        if not math.isfinite(train_loss):
            raise VptError(
                f"Training diverged at step {step}: the loss is {train_loss}. "
                "Lower the learning rate or raise the temperature."
            )
        metrics = {"step": step, "train_loss": train_loss}
        self.history.append(metrics)
        if validation := result.validate():
            logits, targets = validation
            metrics["val_accuracy"] = (logits.argmax(dim=1) == targets).sum().item() / len(targets)
            metrics["val_loss"] = cross_entropy(logits, targets).item()
            score = (metrics["val_accuracy"], -metrics["val_loss"])
            self._evaluations_since_best = 0 if score > self.best_score else self._evaluations_since_best + 1
            self.best_score = max(score, self.best_score)
        if self._evaluations_since_best == 0:
            self.best_state = result.copy_state()


def run_training_loop[State](
    forward: Callable[[], ForwardResult[State]],
    scheduler: LambdaLR,
    step_count: int,
    patience: int | None = None,
    evaluation_steps: Container[int] | None = None,
    max_gradient_norm: float | None = None,
) -> BestStepTracker[State]:
    """Run up to `step_count` updates of the scheduler's optimizer, and return the best state and the history.

    The last step and those in `evaluation_steps` are evaluated; by default, all are. Step 0 precedes any update.
    """
    optimizer = scheduler.optimizer
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tracker: BestStepTracker[State] = BestStepTracker(patience)
    with create_progress_bar(step_count, "Training", "steps") as progress_bar:
        for step in range(step_count + 1):
            result = forward()
            if step == step_count or evaluation_steps is None or step in evaluation_steps:
                tracker.record_step(step, result)
            if step == step_count or tracker.should_stop:
                break
            result.loss.backward()
            if max_gradient_norm:
                clip_grad_norm_(parameters, max_gradient_norm)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            progress_bar.update()
    return tracker


def create_cosine_schedule(optimizer: Optimizer, step_count: int, anneal: bool) -> LambdaLR:
    """Return a scheduler that anneals the learning rate to zero along a cosine, or keeps it constant."""

    def compute_factor(step: int) -> float:
        return math.cos(step / max(step_count, 1) * math.pi / 2) ** 2 if anneal else 1.0

    return LambdaLR(optimizer, compute_factor)


def iter_batch_indices(example_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of example indices indefinitely, reshuffled for each epoch."""
    while True:
        yield from np.split(rng.permutation(example_count), range(batch_size, example_count, batch_size))
