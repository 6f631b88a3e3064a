"""Figures and lists, as the advice spells them."""

from collections.abc import Iterable

from shardkv_cli.advisor.model import Advice, CandidateKey, ColumnProfile
from shardkv_cli.terminal import counted
from shardkv_cli.units import format_size


def percent(share: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{min(share, 0.999):.1%}" if 0 < share < 0.095 or 0.99 < share < 1 else f"{share:.0%}"


def amount(size: int) -> str:
    return format_size(size).replace(".0 ", " ")


def listed(words: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def verdict(candidate: CandidateKey, best: CandidateKey) -> str:
    """The chief reason that a key lost, in a few words."""
    if candidate is best:
        return "recommended"
    if not candidate.unique:
        return f"would overwrite {candidate.overwritten:,} of the rows"
    if candidate.rises:
        return "every new row goes to one end"
    if candidate.cost < best.cost:
        return "its fields may change" if candidate.unproven else "not worth a new key"
    if candidate.write_share > 1.15 * best.write_share:
        return "less even writes"
    by_key = [sum(r.through == "key" for r in each.reach) for each in (candidate, best)]
    if by_key[0] < by_key[1] or len(candidate.indexes) > len(best.indexes):
        return "more reads need an index"
    crossing = [sum(t.crossing_share for t in each.transactions) for each in (candidate, best)]
    if crossing[0] > crossing[1]:
        return "transactions cross partitions"
    if [r.through for r in candidate.reach] != [r.through for r in best.reach]:
        return "slower reads"
    if candidate.range and not best.range:
        return "no better, and its ranges need tuning"
    if candidate.partitions.largest_bytes > 2 * best.partitions.largest_bytes:
        return "larger partitions"
    return "no better"


def basis(advice: Advice) -> str:
    rows, nodes = counted(advice.rows, "row"), counted(advice.nodes, "node")
    return f"Based on {rows} ({amount(advice.size_bytes)}), tried on {nodes}"


def trend(column: ColumnProfile) -> str:
    return "" if not column.monotonic else "rises" if column.monotonicity > 0 else "falls"
