"""Compiles a packed forest, on the host, into the straight-line program that `steps` runs.

A slot holds one int32 for each row. An operation tests the slot `tested` against a range, and has
two operands, each a slot plus a leaf's value:

- SELECT: `out = first if inside else second`. This gives, for each node, the value that a row
  would get from there, and whether the row gets there (as -1 or 0).
- JUMP: `out += first - second` for the rows inside that are set in `reached`.
- MEMBER: `out = sets[low + tested]`, which turns a category test into a range test.

When column j rises from one bin to the next and a node on j changes sides, a row's answer jumps by
the difference between the node's two subtrees, if the row gets to that node. Nodes on j above and
below follow the bin; all others follow the row.
"""

from gpu_pfi_kernels.kernel import Array, Integer, host_function, portable, wide
from gpu_pfi_kernels.trees import COLUMN, LOW, RIGHT, SPAN, goes_right

SELECT, JUMP, MEMBER = range(3)
ZEROS, ONES, TOTAL, SPARE, FIRST_BIN = range(5)

# What is known of each node of the tree in hand. An operand is a slot, or minus a leaf's row.
PARENT, TESTED, VALUE, REACH, COLUMNS_BELOW, OPERAND, LISTED = range(7)
N_NOTES = 7
# The counts: operations written, the next free slot, and the slots needed so far.
WRITTEN, FREE, NEEDED = range(3)


@portable
def _emit(
    operations: Array, counts: Array, kind: Integer, out: Integer, tested: Integer, low: Integer,
    span: Integer, first: Integer, second: Integer, reached: Integer,
) -> Integer:  # fmt: skip
    """Write an operation, if there is room, and return its `out`: a new slot if that is -1."""
    if out < 0:
        out = counts[FREE]
        counts[FREE] += 1
        counts[NEEDED] = max(counts[NEEDED], counts[FREE])
    if counts[WRITTEN] < len(operations):
        row = operations[counts[WRITTEN]]
        row[0], row[1], row[2], row[3], row[4] = kind, out, tested, low, span
        row[5], row[6] = max(first, ZEROS), max(second, ZEROS)
        row[7], row[8], row[9] = max(-first, 0), max(-second, 0), reached
    counts[WRITTEN] += 1
    return out


@portable
def _range_to(nodes: Array, node: Integer, child: Integer) -> tuple[Integer, Integer]:
    """The values of the node's tested slot that lead to this child."""
    low, span = wide(nodes[node, LOW]), wide(nodes[node, SPAN])
    if span < 0:
        low, span = wide(1), wide(1)
    return (low + span, -span) if child == node + 1 else (low, span)


@portable
def _child_at(nodes: Array, sets: Array, node: Integer, bin_: Integer) -> Integer:
    right = goes_right(sets, nodes[node, LOW], nodes[node, SPAN], bin_)
    return wide(nodes[node, RIGHT]) if right else node + 1


@portable
def _value_at(
    nodes: Array, sets: Array, root: Integer, notes: Array, operations: Array, counts: Array,
    top: Integer, column: Integer, bin_: Integer,
) -> Integer:  # fmt: skip
    """The operand that holds the value of the subtree `top` when `column` is in this bin."""
    listed, done = 1, 0
    notes[0, LISTED] = top
    while done < listed:
        node = notes[done, LISTED]
        done += 1
        if nodes[node, COLUMN] == column:
            notes[listed, LISTED] = _child_at(nodes, sets, node, bin_)
            listed += 1
        elif notes[node - root, COLUMNS_BELOW] >> (column & 63) & 1:
            notes[listed, LISTED], notes[listed + 1, LISTED] = node + 1, nodes[node, RIGHT]
            listed += 2
    for position in range(listed - 1, -1, -1):
        node = notes[position, LISTED]
        note = notes[node - root]
        note[OPERAND] = note[VALUE]
        if nodes[node, COLUMN] == column:
            note[OPERAND] = notes[_child_at(nodes, sets, node, bin_) - root, OPERAND]
        elif note[COLUMNS_BELOW] >> (column & 63) & 1:
            child = wide(nodes[node, RIGHT])
            left, right = notes[node + 1 - root], notes[child - root]
            if left[OPERAND] != left[VALUE] or right[OPERAND] != right[VALUE]:
                low, span = _range_to(nodes, node, child)
                note[OPERAND] = _emit(
                    operations, counts, SELECT, -1, note[TESTED], low, span, right[OPERAND],
                    left[OPERAND], 0,
                )  # fmt: skip
    return notes[top - root, OPERAND]


@portable
def _emit_jump(
    nodes: Array, sets: Array, root: Integer, notes: Array, operations: Array, counts: Array,
    node: Integer, bin_: Integer, table: Integer,
) -> None:  # fmt: skip
    """The jump of a node that changes sides between this bin and the one before."""
    column = wide(nodes[node, COLUMN])
    highest = child = node
    while child != root:
        parent = notes[child - root, PARENT]
        if nodes[parent, COLUMN] == column:
            before = _child_at(nodes, sets, parent, bin_ - 1)
            if before != child or _child_at(nodes, sets, parent, bin_) != child:
                return  # out of reach, or part of that ancestor's own jump
            highest = parent
        child = parent

    # A row gets here if it gets to the parent of `highest` and passes the other columns' tests
    # from there on. The last of those tests goes into the jump itself.
    top = root if highest == root else notes[highest - root, PARENT]
    reached, tested, low, span = notes[top - root, REACH], wide(ZEROS), 0, 1
    child = node
    while child != top:
        parent = notes[child - root, PARENT]
        if nodes[parent, COLUMN] != column:
            if tested != ZEROS:
                reached = _emit(operations, counts, SELECT, -1, tested, low, span, reached, 0, 0)
            tested = notes[parent - root, TESTED]
            low, span = _range_to(nodes, parent, child)
        child = parent
    after = before = wide(0)
    for side in range(bin_ - 1, bin_ + 1):
        top = _child_at(nodes, sets, node, side)
        before = after
        after = _value_at(nodes, sets, root, notes, operations, counts, top, column, side)
    _emit(operations, counts, JUMP, table + bin_, tested, low, span, after, before, reached)


@host_function
def compile_trees(
    nodes: Array, sets: Array, roots: Array, tables: Array, notes: Array,
    operations: Array, counts: Array, ends: Array,
) -> None:  # fmt: skip
    """Write the operations of the trees, and in `ends` their count after each tree.

    `nodes` is int32 (nodes, 4), and `notes` int64 (nodes of the largest tree, N_NOTES). If
    `counts[WRITTEN]` ends above the room in `operations`, call again with that much room.
    """
    for number in range(len(roots) - 1):
        root, end = wide(roots[number]), wide(roots[number + 1])
        counts[FREE] = tables[-1]
        for node in range(end - 1, root - 1, -1):
            note, column = notes[node - root], wide(nodes[node, COLUMN])
            child = wide(nodes[node, RIGHT])
            if column < 0:
                note[VALUE], note[COLUMNS_BELOW] = -child, 0
                continue
            left, right = notes[node + 1 - root], notes[child - root]
            left[PARENT] = right[PARENT] = node
            note[COLUMNS_BELOW] = left[COLUMNS_BELOW] | right[COLUMNS_BELOW] | 1 << (column & 63)
            note[TESTED] = FIRST_BIN + column
            if nodes[node, SPAN] < 0:
                low = wide(nodes[node, LOW])
                note[TESTED] = _emit(operations, counts, MEMBER, -1, note[TESTED], low, 0, 0, 0, 0)
            low, span = _range_to(nodes, node, child)
            note[VALUE] = _emit(
                operations,
                counts,
                SELECT,
                -1,
                note[TESTED],
                low,
                span,
                right[VALUE],
                left[VALUE],
                0,
            )
        _emit(operations, counts, JUMP, TOTAL, ZEROS, 0, 1, notes[0, VALUE], 0, ONES)

        notes[0, REACH] = ONES
        for node in range(root + 1, end):
            if nodes[node, COLUMN] < 0:
                continue
            if nodes[node + 1, COLUMN] >= 0 or nodes[nodes[node, RIGHT], COLUMN] >= 0:
                parent = notes[node - root, PARENT]
                above = notes[parent - root]
                low, span = _range_to(nodes, parent, node)
                notes[node - root, REACH] = _emit(
                    operations, counts, SELECT, -1, above[TESTED], low, span, above[REACH], 0, 0
                )

        kept = counts[FREE]
        for node in range(root, end):
            column = wide(nodes[node, COLUMN])
            if column < 0:
                continue
            table = wide(tables[column])
            n_bins = tables[column + 1] - table
            low, span = wide(nodes[node, LOW]), wide(nodes[node, SPAN])
            # A range changes sides at its two ends at most; a set may do so at any bin.
            first, stride = (wide(1), wide(1)) if span < 0 else (low, max(span, 1))
            for bin_ in range(first, n_bins, stride):
                if _child_at(nodes, sets, node, bin_) != _child_at(nodes, sets, node, bin_ - 1):
                    counts[FREE] = kept
                    _emit_jump(nodes, sets, root, notes, operations, counts, node, bin_, table)
        ends[number] = counts[WRITTEN]
