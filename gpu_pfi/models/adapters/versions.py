"""Optional libraries may be installed at any version, whatever this package declares."""

import re
import sys

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.models.adapters.traits import parts_of

OLDEST_XGBOOST = (2, 1)
"""Earlier versions are not made for NumPy 2, and those before 2.0 have no `device` setting."""


def xgboost_is_too_old() -> bool:
    version = getattr(sys.modules.get("xgboost"), "__version__", None)
    return bool(version and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_XGBOOST)


def check_xgboost_version() -> None:
    if xgboost_is_too_old():
        raise ValueError(
            f"XGBoost {sys.modules['xgboost'].__version__} is too old: gpu_pfi needs "
            f"{'.'.join(map(str, OLDEST_XGBOOST))} or later. Upgrade it with: "
            "pip install --upgrade xgboost"
        )


def check_versions(estimator: object) -> None:
    """Raise ValueError if the estimator, or any inside it, is from a library that is too old."""
    if xgboost_is_too_old() and any(
        is_instance(part, "xgboost", "Booster", "XGBModel") for part in parts_of(estimator)
    ):
        check_xgboost_version()
