"""Fits the cost model's parameters to measurements.

This is a robust least-squares fit in log space. Each measurement's residual is the log of its
predicted time over its measured time. The unknowns are the logs of the parameters, which keeps them
positive. A weak prior pulls each parameter towards its default, so a parameter that no measurement
depends on stays there.

The model takes the fastest of several algorithms, so the loss has several local minima. The fit
therefore starts from several points and keeps the best result. From each start it runs twice:
first with a loss that damps outliers a little, and then with one that nearly ignores them.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np
from scipy.optimize import least_squares

from nccl_base.operations import Op
from nccl_sim.model.cost import Array, Parameters, cost
from nccl_sim.model.nccl_tests import Measurement

# Smaller operations are mostly the host's launch, and matter little to a job.
MIN_SIGNIFICANT_BYTES = 64 << 10
_SMALL_SIZE_WEIGHT = 0.3
# A measurement starts to count as an outlier once |log(predicted / measured)| exceeds this.
_OUTLIER_SCALE = 0.04
# Moving a parameter from its default by a factor of e costs as much as an error of this size.
_PRIOR_WEIGHT = 0.06
# Fewer measurements are weighted to count as this many, or they could not overcome the prior.
_MIN_EFFECTIVE_ROWS = 150
# A parameter stays within this factor of its default.
_MAX_FACTOR_FROM_DEFAULT = 1e4
# These parameters are shares of a link, and so are at most 1.
_SHARES = ("all_to_all_share", "tree_share")
_N_STARTS = 6
# The standard deviation of the random starts around the defaults, in log space.
_START_SPREAD = 0.6
_DERIVATIVE_STEP = 1e-7
# A parameter that only the prior acts on comes back to within this of its default, in log space.
_NEAR_DEFAULT = 0.05

_Damping = Callable[[Array], Array]


@dataclass(frozen=True)
class _Columns:
    """This holds the measurements as arrays."""

    rows_of_op: dict[Op, Array]
    nodes: Array
    gpus_per_node: Array
    bytes: Array
    duration_ns: Array
    launch_bound: Array  # The host was the limit, so the time is only an upper bound on NCCL's.

    @staticmethod
    def of(rows: Sequence[Measurement]) -> "_Columns":
        ops = np.array([row.op.value for row in rows])
        return _Columns(
            rows_of_op={op: np.flatnonzero(ops == op.value) for op in Op if op.value in ops},
            nodes=np.array([row.nodes for row in rows], float),
            gpus_per_node=np.array([row.gpus_per_node for row in rows], float),
            bytes=np.array([row.bytes for row in rows], float),
            duration_ns=np.array([row.duration_ns for row in rows], float),
            launch_bound=np.array([row.launch_bound for row in rows], bool),
        )

    def log_errors(self, points: Array, nvls: bool) -> Array:
        """Return log(predicted / measured), with a row per point and a column per measurement.

        A point is a row with the log of each parameter.
        """
        n_points = len(points)
        errors = np.empty((n_points, len(self.bytes)))
        for op, rows in self.rows_of_op.items():
            # The model works element by element, so a parameter may be an array too. One call then
            # covers every pair of a point and a measurement.
            parameters = Parameters(*np.repeat(np.exp(points).T, len(rows), axis=1))
            tiled = np.tile(rows, n_points)
            costs = cost(
                parameters,
                nvls,
                op,
                self.nodes[tiled],
                self.gpus_per_node[tiled],
                self.bytes[tiled],
            )
            assert costs is not None
            predicted_ns = costs.duration_ns.reshape(n_points, len(rows))
            errors[:, rows] = np.log(predicted_ns / self.duration_ns[rows])
        return errors


def relative_errors(parameters: Parameters, nvls: bool, rows: Sequence[Measurement]) -> Array:
    """Return predicted / measured - 1 for each row, which is positive if the model is too slow."""
    (log_errors,) = _Columns.of(rows).log_errors(np.log([astuple(parameters)]), nvls)
    errors: Array = np.expm1(log_errors)
    return errors


def _huber_damping(errors: Array) -> Array:
    """Shrink large errors so that their squares grow linearly, as in the Huber loss."""
    damped: Array = errors / np.sqrt(1 + np.abs(errors) / _OUTLIER_SCALE)
    return damped


def _cauchy_damping(errors: Array) -> Array:
    """Shrink large errors so that their squares are the Cauchy loss.

    SciPy has this loss built in, but would apply it to the prior as well.
    """
    damped: Array = (
        np.sign(errors) * _OUTLIER_SCALE * np.sqrt(np.log1p((errors / _OUTLIER_SCALE) ** 2))
    )
    return damped


class _Objective:
    """Computes the residuals to minimize: one for each measurement, then one for each parameter."""

    def __init__(self, rows: Sequence[Measurement], nvls: bool, defaults: Array) -> None:
        self._columns = _Columns.of(rows)
        self._nvls = nvls
        self._defaults = defaults
        weights = np.where(self._columns.bytes < MIN_SIGNIFICANT_BYTES, _SMALL_SIZE_WEIGHT, 1)
        self._weights = weights * np.sqrt(max(_MIN_EFFECTIVE_ROWS / len(rows), 1))

    def _residuals_at(self, points: Array, damp: _Damping) -> Array:
        errors = self._columns.log_errors(points, self._nvls)
        # Where the host was the limit, NCCL may well be faster than the measurement.
        errors = np.where(self._columns.launch_bound, np.maximum(errors, 0), errors)
        return np.hstack([self._weights * damp(errors), _PRIOR_WEIGHT * (points - self._defaults)])

    def residuals(self, point: Array, damp: _Damping) -> Array:
        residuals: Array = self._residuals_at(point[np.newaxis], damp)[0]
        return residuals

    def jacobian(self, point: Array, damp: _Damping) -> Array:
        """Estimate the residuals' derivatives by forward differences, all in one batch."""
        stepped = point + _DERIVATIVE_STEP * np.eye(len(point))
        residuals = self._residuals_at(np.vstack([point, stepped]), damp)
        derivatives: Array = (residuals[1:] - residuals[0]).T / _DERIVATIVE_STEP
        return derivatives


def fit_parameters(rows: Sequence[Measurement], nvls: bool) -> tuple[Parameters, float]:
    """Return the parameters that fit the measurements best, and their loss."""
    defaults = np.log(astuple(Parameters()))
    objective = _Objective(rows, nvls, defaults)
    is_share = np.array([field.name in _SHARES for field in fields(Parameters)])
    lower = defaults - np.log(_MAX_FACTOR_FROM_DEFAULT)
    upper = np.where(is_share, 0, defaults + np.log(_MAX_FACTOR_FROM_DEFAULT))

    random = np.random.default_rng(0)
    results = []
    for start in range(_N_STARTS):
        offset = random.normal(0, _START_SPREAD, len(defaults))
        point = defaults if start == 0 else np.clip(defaults + offset, lower, upper)
        for damp in (_huber_damping, _cauchy_damping):
            result = least_squares(
                objective.residuals,
                point,
                jac=objective.jacobian,
                bounds=(lower, upper),
                args=(damp,),
                ftol=1e-5,
                max_nfev=60,
            )
            point = result.x
        results.append(result)
    best = min(results, key=lambda result: result.cost)

    # Reset a parameter that no measurement depends on, so that it reads exactly as its default.
    is_unused = ~objective.jacobian(best.x, _huber_damping)[: len(rows)].any(axis=0)
    point = np.where(is_unused & (np.abs(best.x - defaults) < _NEAR_DEFAULT), defaults, best.x)
    rounded = [float(f"{value:.4g}") for value in np.exp(point)]
    return Parameters(*rounded), float(best.cost)
