"""Running a clustering to its end, beside writers that do not wait for it."""

from collections.abc import Sequence

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.services.cluster import Clustering, ClusteringResult
from hudi_flight_engine.services.retry import with_retries


def cluster(
    context: TableContext, sort_by: Sequence[str] = (), *, least_groups: int = 1
) -> ClusteringResult:
    clustering = Clustering(context, sort_by, least_groups=least_groups)
    with context.clustering:
        while with_retries(context, clustering.step):
            pass
    return clustering.result
