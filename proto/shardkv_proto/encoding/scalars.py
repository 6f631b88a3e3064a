"""The values of numpy and pandas, as Python's own. Neither library is imported for it."""

import sys
from datetime import UTC, date, datetime, time
from typing import Any


def native(value: Any) -> Any:
    """Any other value is returned as it is, as is one that Python cannot hold."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if not numpy or not isinstance(value, numpy.generic | numpy.ndarray):
        return value
    if value.ndim:
        return list(value)
    if (masks := sys.modules.get("numpy.ma")) and value is masks.masked:
        return None
    if value.dtype.kind == "M":  # It cannot have a zone, and counts from 1970 in UTC.
        # A cast to a finer unit would wrap around, and make another time of one out of range.
        is_finer = numpy.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
        moment = (value.astype("datetime64[us]") if is_finer else value).item()
        if isinstance(moment, datetime):
            return moment.replace(tzinfo=UTC)
        if isinstance(moment, date):
            return datetime.combine(moment, time(), UTC)
        return None if moment is None else value
    return value if value.dtype.kind in "mV" else value.item()
