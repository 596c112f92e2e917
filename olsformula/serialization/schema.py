"""The file keys of each saved record, with the Python field that each one holds.

Every key is a string literal, so renaming a field never changes a file. To save a new field, add
it to both functions of its record, give it a default in `migrations.migrate_version_2`, and
describe it in docs/saving.md.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.base import SandwichCovariance
from olsformula.covariance.cr2 import CR2Covariance
from olsformula.covariance.hac import HACCovariance
from olsformula.design.model_spec import FitOptions
from olsformula.design.sample import RowCounts
from olsformula.diagnostics.residual_statistics import ResidualStatistics
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS, Covariance
from olsformula.estimation.estimates import FTest
from olsformula.exceptions import FitWarning
from olsformula.serialization.version_1 import Version1CR2Covariance
from olsformula.transforms.state import LevelUse, StateKey, States

type Record = Mapping[str, Any]


def encode_options(options: FitOptions) -> Record:
    """Encode `options` without `env`. A contrast that was not given by name becomes null."""
    return {
        "weights": options.weights,
        "freq_weights": options.freq_weights,
        "offset": options.offset,
        "subset": options.subset,
        "contrasts": {k: c if isinstance(c, str) else None for k, c in options.contrasts.items()},
        "missing": options.missing,
        "cov_type": options.cov_type,
        "cluster": options.cluster,
        "maxlags": options.maxlags,
        "unit": options.unit,
        "time": options.time,
        "progress": options.progress,
    }


def decode_options(record: Record, env: Mapping[str, Any]) -> FitOptions:
    """Decode `record`, and attach `env`."""
    return FitOptions(
        weights=record["weights"],
        freq_weights=record["freq_weights"],
        offset=record["offset"],
        subset=record["subset"],
        contrasts=record["contrasts"],
        missing=record["missing"],
        cov_type=record["cov_type"],
        cluster=record["cluster"],
        maxlags=record["maxlags"],
        unit=record["unit"],
        time=record["time"],
        progress=record["progress"],
        env=env,
    )


def encode_covariance(covariance: Covariance) -> Record:
    """Encode the fields that every `covariance` has, and those of its estimator."""
    record: dict[str, Any] = {
        "name": covariance.name,
        "scale": covariance.scale,
        "df": covariance.df,
        "clusters": covariance.cluster_counts,
        "coefficient_df": covariance.coefficient_df,
        "cautions": encode_warnings(covariance.fit_warnings),
    }
    if isinstance(covariance, SandwichCovariance):
        # Exact symmetry lets the file omit the entries below the diagonal.
        record["meat"] = (covariance.meat + covariance.meat.T) / 2
        record["unknown"] = covariance.inestimable_directions
        record["single_cluster_directions"] = covariance.single_cluster_directions
    if isinstance(covariance, HACCovariance):
        record["maxlags"] = covariance.maxlags
    if isinstance(covariance, CR2Covariance):
        record["score_mean"] = covariance.score_mean
        record["score_products"] = covariance.score_products
        record["joint_df_known"] = not isinstance(covariance, Version1CR2Covariance)
    return record


def decode_covariance(record: Record, column_count: int, rank: int) -> Covariance:
    """Decode `record` for a model matrix with this `column_count` and `rank`."""
    estimator = COVARIANCE_ESTIMATORS[record["name"]]
    if issubclass(estimator, CR2Covariance) and not record["joint_df_known"]:
        estimator = Version1CR2Covariance
    coefficient_df = record["coefficient_df"]
    construct: partial[Covariance] = partial(
        estimator,
        name=record["name"],
        scale=record["scale"],
        df=record["df"],
        cluster_counts=record["clusters"],
        coefficient_df=None if coefficient_df is None else to_array(coefficient_df, column_count),
        fit_warnings=decode_warnings(record["cautions"]),
    )
    if issubclass(estimator, SandwichCovariance):
        meat = to_array(record["meat"], rank, rank)
        directions = tuple(to_array(rows, -1, rank) for rows in record["single_cluster_directions"])
        construct = partial(
            construct,
            meat=meat,
            inestimable_directions=record["unknown"],
            single_cluster_directions=directions,
        )
    if issubclass(estimator, HACCovariance):
        construct = partial(construct, maxlags=record["maxlags"])
    if issubclass(estimator, CR2Covariance):
        construct = partial(
            construct, score_mean=record["score_mean"], score_products=record["score_products"]
        )
    return construct()


def encode_counts(counts: RowCounts) -> Record:
    """Encode `counts`. The keys of `dropped` are not all strings, so it becomes a list of pairs."""
    return {
        "nobs": counts.nobs,
        "n_dropped": counts.n_dropped,
        "dropped": list(counts.dropped_counts.items()),
        "log_weights": counts.log_weight_sum,
        "absorbed_rank": counts.absorbed_rank,
        "recoverable_rows": counts.recoverable_row_count,
    }


def decode_counts(record: Record) -> RowCounts:
    """Decode the row counts in `record`."""
    return RowCounts(
        nobs=record["nobs"],
        n_dropped=record["n_dropped"],
        dropped_counts=dict(record["dropped"]),
        log_weight_sum=record["log_weights"],
        absorbed_rank=record["absorbed_rank"],
        recoverable_row_count=record["recoverable_rows"],
    )


def encode_residual_statistics(statistics: ResidualStatistics) -> Record:
    """Encode the `statistics` at the foot of a summary."""
    return {
        "skew": statistics.skew,
        "kurtosis": statistics.kurtosis,
        "durbin_watson": statistics.durbin_watson,
        "omnibus": statistics.omnibus,
        "omnibus_pvalue": statistics.omnibus_pvalue,
        "jarque_bera": statistics.jarque_bera,
        "jarque_bera_pvalue": statistics.jarque_bera_pvalue,
    }


def decode_residual_statistics(record: Record) -> ResidualStatistics:
    """Decode the residual statistics in `record`."""
    return ResidualStatistics(
        skew=float(record["skew"]),
        kurtosis=float(record["kurtosis"]),
        durbin_watson=float(record["durbin_watson"]),
        omnibus=float(record["omnibus"]),
        omnibus_pvalue=float(record["omnibus_pvalue"]),
        jarque_bera=float(record["jarque_bera"]),
        jarque_bera_pvalue=float(record["jarque_bera_pvalue"]),
    )


def encode_f_test(test: FTest) -> list[float]:
    """Encode `test` as a list."""
    return [test.F, test.df_num, test.df_denom, test.pvalue]


def decode_f_test(values: tuple[Any, ...]) -> FTest:
    """Decode the four `values` of an F test."""
    return FTest(F=values[0], df_num=values[1], df_denom=values[2], pvalue=values[3])


def encode_states(states: States) -> list[tuple[Any, ...]]:
    """Encode each of the transform `states` as a list, with its key's four parts first."""
    return [
        (
            key.expression,
            key.position,
            key.scope,
            key.use and key.use.value,
            state[:2] if key.use else state,
        )
        for key, state in states.items()
    ]


def decode_states(entries: tuple[Any, ...]) -> States:
    """Decode the transform states in `entries`."""
    return {
        StateKey(expression, position, scope, use and LevelUse(use)): state
        for expression, position, scope, use, state in entries
    }


def encode_warnings(warnings: tuple[FitWarning, ...]) -> list[str]:
    """Encode `warnings` as messages without row labels."""
    return [str(warning.drop_row_labels()) for warning in warnings]


def decode_warnings(messages: tuple[str, ...]) -> tuple[FitWarning, ...]:
    """Decode warning `messages`."""
    return tuple(map(FitWarning, messages))


def to_array(values: Any, *shape: int) -> FloatArray:
    """Convert `values` to floats, and raise ValueError unless they fill `shape`."""
    return np.array(values, dtype=float).reshape(shape)
