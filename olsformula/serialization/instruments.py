"""The saved section of a model with instruments: the R factor of ``[X Z y]``, and its tests."""

from collections.abc import Sequence

import numpy as np

from olsformula.design.design_info import DesignInfo, VariableEncoding
from olsformula.design.joint_design import JointDesign
from olsformula.estimation.derived_regression import build_joint_design, get_instrumentation
from olsformula.estimation.instrument_tests import AndersonRubinMoments
from olsformula.estimation.result import FitResult, SavedResults
from olsformula.estimation.two_stage import Instrumentation, JointFactor, solve_two_stage
from olsformula.inference.anderson_rubin import resolve_anderson_rubin_moments
from olsformula.inference.instruments import InstrumentTests, run_instrument_tests
from olsformula.linalg.model_matrix import ColumnRoles
from olsformula.linalg.r_factor import RFactor
from olsformula.serialization.redaction import center_factor_on_means, round_to_powers_of_two
from olsformula.serialization.schema import Record, decode_f_test, encode_f_test, to_array


def encode_joint_factor(fit: FitResult) -> Record:
    """Encode the R factor of ``[X Z y]``, centered on means instead of on one row's values."""
    r_factor, total_error, float64_error = get_instrumentation(fit).joint
    if fit.saved_results is None and fit.design.formula.has_intercept:
        columns = [k for k, indices in build_joint_design(fit).joint_numeric_columns if indices]
        r_factor = center_factor_on_means(r_factor, [*columns, -1])
        total_error, float64_error = map(round_to_powers_of_two, (total_error, float64_error))
    return {
        "means": r_factor.column_centers,
        "r": r_factor.r,
        "rounding": total_error,
        "float64_rounding": float64_error,
    }


def decode_instrumentation(
    record: Record, design: DesignInfo, encodings: Sequence[VariableEncoding], nobs: int
) -> Instrumentation:
    """Solve the joint R factor in ``record`` again, given the ``encodings`` of the instruments."""
    joint_design = JointDesign(design.formula, design.encodings, design.states, None, encodings)
    roles = ColumnRoles(len(design.column_names), len(joint_design.instrument_columns))
    count = sum(roles)
    r = np.asfortranarray(to_array(record["r"], -1, count))
    joint = JointFactor(
        RFactor(r, to_array(record["means"], count), nobs, roles),
        to_array(record["rounding"], count),
        to_array(record["float64_rounding"], count),
    )
    return solve_two_stage(joint_design, joint)[1].instrumentation


def encode_instrument_tests(fit: FitResult) -> Record:
    """Run and encode the tests of ``fit``, which may need its rows."""
    tests, moments = run_instrument_tests(fit), None
    if len(tests.first_stages) == 1:
        center, scale, scores, covariances, df = resolve_anderson_rubin_moments(fit)
        moments = {
            "center": center,
            "scale": scale,
            "scores": scores,
            "covariances": list(covariances),
            "df": df,
        }
    return {
        "first_stage": list(map(encode_f_test, tests.first_stages)),
        "wu_hausman": encode_f_test(tests.wu_hausman),
        "overidentification": tests.overidentification,
        "anderson_rubin": moments,
    }


def restore_instrument_tests(saved: SavedResults, record: Record | None) -> SavedResults:
    """Return ``saved`` with the tests in ``record``, which is None if the rows were unavailable."""
    if record is None:
        return saved
    statistic, df = record["overidentification"]
    tests = InstrumentTests(
        list(map(decode_f_test, record["first_stage"])),
        decode_f_test(record["wu_hausman"]),
        (float(statistic), int(df)),
    )
    moments, count = record["anderson_rubin"], tests.first_stages[0].df_num
    return saved._replace(
        instrument_tests=tests,
        anderson_rubin_moments=moments
        and AndersonRubinMoments(
            float(moments["center"]),
            float(moments["scale"]),
            to_array(moments["scores"], 2, count),
            to_array(moments["covariances"], 3, count, count),
            moments["df"],
        ),
    )
