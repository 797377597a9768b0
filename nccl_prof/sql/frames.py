"""Returns a query's result as an Arrow table, or as a pandas or Polars data frame."""

from typing import Any, Literal

from nccl_base.errors import Error
from nccl_base.extras import require
from nccl_prof.sql.database import Session
from nccl_prof.sql.query import check_sql, distinct_names, explaining_errors

Library = Literal["arrow", "pandas", "polars"]
# Each key is also the name of the extra that installs these. DuckDB reaches Polars through Arrow.
_MODULES = {"arrow": ["pyarrow"], "pandas": ["pandas"], "polars": ["polars", "pyarrow"]}


def check_library(library: str) -> None:
    """Raise an error unless this library is known and installed."""
    if not isinstance(library, str) or library not in _MODULES:
        raise Error(f"`to` must be 'arrow', 'pandas' or 'polars', and not {library!r}.")
    for module in _MODULES[library]:
        require(module, f"[{library}]", f"query(to={library!r})")


def fetch_frame(session: Session, sql: str, parameters: Any, library: Library) -> Any:
    """Run a query, and let DuckDB convert its columns without making an object for each value."""
    with explaining_errors(session):
        check_sql(session, sql)
        result = session.relation(sql, parameters)
        names = distinct_names(result.columns)
        if library == "arrow":
            return result.to_arrow_table().rename_columns(names)
        frame = result.df() if library == "pandas" else result.pl()
        frame.columns = names
        return frame
