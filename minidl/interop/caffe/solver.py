"""A Caffe solver file: its net, method and schedule."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path, checked
from minidl.backends import Backend
from minidl.errors import ConfigError, MinidlError, did_you_mean
from minidl.graph import Blob, Shape, ops
from minidl.interop.caffe.data import tops_and_batch_size
from minidl.interop.caffe.definition import Definition, definition, located, parse
from minidl.interop.caffe.net import build
from minidl.interop.caffe.schema import Message, choice, new
from minidl.layers import Layer
from minidl.net import Net, core_of
from minidl.solver import Solver, methods, schedules
from minidl.text import brief


@dataclass(frozen=True)
class CaffeAdam(methods.Adam):
    """Adam with `eps` added before the bias correction, as in Caffe."""

    def step(self, scope: methods.MethodScope, w: Blob, g: Blob) -> Blob:
        first, second = self.betas
        mean, square = scope.average("mean", g, first), scope.average("square", g * g, second)
        correction = scope.by_count("correction", lambda n: np.sqrt(1 - second**n) / (1 - first**n))
        return w - scope.lr * correction * mean / (ops.sqrt(square) + self.eps)


@dataclass(frozen=True)
class CaffeSigmoid(schedules.Schedule):
    """`lr / (1 + exp(−gamma · (t − step_size)))`."""

    lr: float
    gamma: float
    step_size: int

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * np.exp(-np.logaddexp(0, -self.gamma * (t - self.step_size)))


@dataclass(frozen=True)
class CaffeSolver:
    """What a solver file says. `options` are keywords for `md.Solver`."""

    path: Path
    method: methods.Method
    max_iter: int
    options: dict[str, Any]
    snapshot_prefix: str | None
    _file: Message = field(repr=False)

    @checked
    def net(
        self,
        weights: PathLike | None = None,
        data: Sequence[Layer] | None = None,
        backend: Backend | str | None = None,
        *,
        skip: Iterable[str] = (),
        shapes: Mapping[str, Shape] | None = None,
        seed: int | None = None,
        classes: Any = None,
    ) -> Net:
        """The net that the file names, with its stages, seed and weights. The arguments are those of `from_caffe`.

        Of several test nets or test states, it has the first.
        """
        file = self._file
        named = [name.strip() for names in file.weights for name in names.split(",")]
        files = [located(name, self.path) for name in named] if weights is None else [weights]
        train, test = self._phase("train"), self._phase("test")
        seed = max(file.random_seed, 0) if seed is None else seed
        return build(train, test, files, data, backend, skip, shapes, seed, classes)

    def solver(self, net: Net, **options: Any) -> Solver:
        """An `md.Solver` with the file's method and intervals, and with `options`, such as `snapshots`, on top."""
        unusable = {
            "validate_every": core_of(net).test.data is None,
            "snapshot_every": options.get("snapshots") is None,
        }
        own = {name: value for name, value in self.options.items() if not unusable.get(name)}
        return Solver(net, self.method, **own | options)

    def own_data(self) -> tuple[list[str], int]:
        """The tops and the batch size of the net's own data, for data layers that are to replace it."""
        return tops_and_batch_size(self._phase("train"), self._phase("test"))

    def _phase(self, phase: str) -> Definition:
        state = self._file.train_state if phase == "train" else (self._file.test_state or [new("State")])[0]
        fields = [f"{phase}_net_param", f"{phase}_net", "net_param", "net", "train_net_param", "train_net"]
        given = {each.name: value for each, value in self._file.ListFields()}
        name = next((name for name in fields if name in given), None)
        if name is None:
            raise ConfigError(f"{self.path} names no net. Give it a `net`.")
        net, path = given[name][0] if name.startswith("test") else given[name], self.path
        if isinstance(net, str):
            net = parse(path := located(net, self.path), "Net")
        return definition(net, path, phase, state.stage, state.level if state.HasField("level") else None)


@checked
def read_caffe_solver(path: PathLike) -> CaffeSolver:
    """The method, schedule, intervals and net of a Caffe solver file."""
    path = as_path(path)
    file = parse(path, "Solver")
    try:
        method = _method(file, _schedule(file))
    except MinidlError as error:
        raise ConfigError(f"{path}: {error}") from None
    options = {
        "validate_every": file.test_interval,
        "snapshot_every": file.snapshot,
        "accumulate": file.iter_size if file.iter_size > 1 else 0,
        "clip_norm": file.clip_gradients / max(file.iter_size, 1),  # Caffe clips the sum, and minidl the mean
    }
    options = {name: value for name, value in options.items() if value > 0}
    return CaffeSolver(path, method, file.max_iter, options, file.snapshot_prefix or None, file)


def _chosen(choices: dict[str, Any], field: str, value: str) -> Any:
    if value not in choices:
        raise ConfigError(f"minidl does not support `{field}: {brief(value)}`. {did_you_mean(value, choices)}")
    return choices[value]


def _schedule(file: Message) -> schedules.Schedule | float:
    lr, gamma = file.base_lr, file.gamma
    policies = {
        "fixed": lambda: lr,
        "step": lambda: schedules.Step(lr, gamma, file.stepsize),
        "multistep": lambda: schedules.MultiStep(lr, gamma, list(file.stepvalue)),
        "exp": lambda: schedules.Exponential(lr, gamma),
        "inv": lambda: schedules.Inv(lr, gamma, file.power),
        "poly": lambda: schedules.Polynomial(lr, file.max_iter, power=file.power) if file.power else lr,
        "sigmoid": lambda: CaffeSigmoid(lr, gamma, file.stepsize),
    }
    return _chosen(policies, "lr_policy", file.lr_policy)()


def _method(file: Message, lr: schedules.Schedule | float) -> methods.Method:
    penalty = _chosen({"L2": "weight_decay", "L1": "l1"}, "regularization_type", file.regularization_type)
    decay = {penalty: file.weight_decay}
    kinds = {
        "SGD": lambda: methods.SGD(lr, file.momentum, **decay),
        "Nesterov": lambda: methods.Nesterov(lr, file.momentum, **decay),
        "AdaGrad": lambda: methods.Adagrad(lr, file.delta, **decay),
        "RMSProp": lambda: methods.RMSProp(lr, file.rms_decay, file.delta, **decay),
        "AdaDelta": lambda: methods.Adadelta(lr, file.momentum, file.delta, **decay),
        "Adam": lambda: CaffeAdam(lr, (file.momentum, file.momentum2), file.delta, **decay),
    }
    older = {name.upper(): name for name in kinds}
    kind = older[choice(file, "solver_type")] if file.HasField("solver_type") else file.type
    if file.momentum and kind in ("AdaGrad", "RMSProp"):
        raise ConfigError(f"{kind} takes no `momentum`.")
    return _chosen(kinds, "type", kind)()
