"""Fits the null model of each column of y, a batch at a time and on the device that suits them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..._backend import (
    CPU,
    Array,
    Device,
    any_true,
    device_of,
    pick,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import ALL
from .classes import fit_classes
from .covariates import Covariates
from .model import NullModel
from .numbers import fit_numbers

MODEL_BYTES = 96 << 20  # of the models that share one pass over X
LEAST_RESPONSES = 32  # that share a pass, however tall they are
HOST_CELLS = 1 << 16


def null_device(device: Device, rows: int, columns: int) -> Device:
    """Where to fit null models that have so many columns of y and covariates in all.

    A fit takes hundreds of short steps, so a small one would keep a GPU waiting for the host.
    """
    return device if device.threaded or rows * columns > HOST_CELLS else CPU


def null_models(
    y: Array, two_classes: np.ndarray, covariates: Covariates, plain: bool, scheduler: Scheduler
) -> Iterator[list[NullModel]]:
    """Models for all columns of y, as many at a time as may be held for one pass over X.

    y is (rows, m) with NaN for missing, and stays where it is. The columns that `two_classes`
    marks have two values. `plain` asks for least squares on the covariates as they are.
    """
    device, (rows, count) = device_of(covariates.values), y.shape
    scheduler = scheduler if device == scheduler.device else Scheduler(device, 1)
    budget = min(MODEL_BYTES, device.work_bytes() // 2) if device.threaded else 6 * MODEL_BYTES
    step = max(budget // (24 * rows), min(budget // (2 * rows), LEAST_RESPONSES), 1)
    models: list[NullModel] = []
    held = 0
    for start in range(0, count, step):
        values = device.put(y[:, start : min(start + step, count)], device.xp.float64)
        for members, used in _by_missing_rows(values, covariates.complete):
            is_logistic = two_classes[start + members] & (not plain)
            numbers = members[~is_logistic]
            own = values if len(numbers) == values.shape[1] else pick(values, ALL, numbers)
            logistic = (
                fit_classes(values[:, at], covariates, used, scheduler, response=start + at)
                for at in members[is_logistic].tolist()
            )
            linear = fit_numbers(own, covariates, used, scheduler, plain, start + numbers)
            for model in chain(linear, logistic):
                size = 8 * rows * (3 * model.fit.basis.shape[1] + 2 * len(model.responses) + 4)
                if models and held + size > budget:
                    yield models
                    models, held = [], 0
                models.append(model)
                held += size
    yield models


def _by_missing_rows(y: Array, complete: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each set of responses that lack the same rows, and the rows that they can use."""
    if not any_true(absent := y != y):
        yield np.arange(y.shape[1]), complete
        return
    missing, groups = to_host(absent).T & complete, defaultdict(list)
    for at, pattern in enumerate(np.packbits(missing, axis=1)):
        groups[pattern.tobytes()].append(at)
    for members in groups.values():
        yield np.array(members), complete & ~missing[members[0]]
