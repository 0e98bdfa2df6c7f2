"""How a model's tables are stored: in which matrices, and in which parts."""

from dlrm.batch import InputShape, TableShape


def stored_parts(table: TableShape, dim: int) -> tuple[TableShape, ...]:
    """The table itself, or its quotient and its remainder, each with its width stated."""
    table = table._replace(dim=table.dim or dim)
    if not (collisions := table.collisions):
        return (table,)
    return (
        table._replace(name=f"{table.name}:quotient", rows=-(-table.rows // collisions)),
        table._replace(name=f"{table.name}:remainder", rows=collisions),
    )


def read_kind(table: TableShape) -> tuple[bool, bool]:
    """Whether a table is factored into a quotient and a remainder, and whether it is weighted."""
    return bool(table.collisions), table.weighted


def matrices(shape: InputShape, dim: int) -> dict[tuple[int, bool], list[TableShape]]:
    """The parts that share a matrix, by its width and whether it is frozen.

    The first matrix is always the trained one of width `dim`, even if no table is in it. Tables
    that are read in the same way lie together, so that one kernel finds all their rows.
    """
    found: dict[tuple[int, bool], list[TableShape]] = {(dim, False): []}
    for table in shape.tables:
        found.setdefault((table.dim or dim, table.frozen), []).extend(stored_parts(table, dim))
    return {key: sorted(parts, key=read_kind) for key, parts in found.items()}


def is_plain(shape: InputShape, dim: int) -> bool:
    """Whether one lookup of a batch's own bags gives the network all that it reads."""
    special = any(table.collisions or table.weighted or table.scale != 1 for table in shape.tables)
    return not (special or shape.sequences) and len(matrices(shape, dim)) == 1
