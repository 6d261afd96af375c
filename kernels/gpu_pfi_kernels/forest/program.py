"""Compiles a packed forest, on the host, into the straight-line program that `steps` runs.

When column j rises from one bin to the next and a node on j changes sides, a row's answer jumps by
the difference between the node's two subtrees, if the row gets to that node. Nodes on j above and
below follow the bin; all others follow the row. So each tree is compiled in three passes: which
rows get to each node, from the root down; the value that each node gives a row, from the leaves up;
and the jumps, which are added to a table with a slot for each bin of j.

A slot holds one int32 for each row. A test is a slot and a range, and a guard is a second test. An
operand is a slot plus a leaf's value. The operations are:

- SELECT: `out = first if test else second`, the value that a row would get from a node.
- REACH: `out = reached if guard else 0`, whether a row gets to a node, as -1 or 0.
- JUMP: `table += first - second` for the rows that are set in `reached` and pass the guard.
- NODE: a SELECT and a JUMP of the same operands, which is all that most nodes need.
- MEMBER: `out = sets[low + tested]`, which turns a category test into a range test.
"""

from typing import NamedTuple

from gpu_pfi_kernels.forest.trees import COLUMN, LOW, RIGHT, SPAN, goes_right
from gpu_pfi_kernels.kernel import Array, Integer, host_function, portable, wide

NODE, REACH, SELECT, JUMP, MEMBER = range(5)

# The first slots hold 0, -1 (all bits set), the unshuffled sum, scratch, and the row's own bins.
# The tables follow, and then the slots of the tree in hand.
ZEROS, ONES, TOTAL, SPARE, FIRST_BIN = range(5)

# An operation's fields. A test has three: slot, low, span. An operand has two: slot, leaf.
KIND, OUT, TEST, FIRST, SECOND, TABLE, REACHED, GUARD, N_FIELDS = 0, 1, 2, 5, 7, 9, 10, 11, 14

# The notes on each node of the tree in hand. There, an operand is a slot or minus a leaf's row.
# - TESTED is the slot that it tests, and ARRIVES the slot that says which rows get to it.
# - VALUE is the operand with its subtree's value, and OPERATION the SELECT that computes it.
# - COLUMNS_BELOW has bit `column % 64` set for each column that the subtree tests.
# - OPERAND and LISTED are scratch for `_value_at`.
PARENT, TESTED, VALUE, ARRIVES, OPERATION, COLUMNS_BELOW, OPERAND, LISTED, N_NOTES = range(9)

# The counts: operations written, the next free slot, and the slots needed so far.
WRITTEN, FREE, NEEDED = range(3)

Test = tuple[Integer, Integer, Integer]


class Draft(NamedTuple):
    """A program while it is written."""

    nodes: Array
    """int32 (nodes, 4)."""

    sets: Array

    notes: Array
    """int64 (nodes of the largest tree, N_NOTES)."""

    operations: Array
    """int32 (room, N_FIELDS), zeros. Those that find no room all go to the last row."""

    counts: Array
    """int64 (3,)."""


@portable
def _append(draft: Draft, kind: Integer) -> Integer:
    """Append an operation whose `out` is a new slot, and return its number."""
    counts = draft.counts
    number = min(counts[WRITTEN], len(draft.operations) - 1)
    draft.operations[number, KIND], draft.operations[number, OUT] = kind, counts[FREE]
    counts[WRITTEN] += 1
    counts[FREE] += kind != JUMP
    counts[NEEDED] = max(counts[NEEDED], counts[FREE])
    return number


@portable
def _set_test(operation: Array, field: Integer, test: Test) -> None:
    operation[field], operation[field + 1], operation[field + 2] = test


@portable
def _set_operands(operation: Array, first: Integer, second: Integer) -> None:
    operation[FIRST], operation[FIRST + 1] = max(first, ZEROS), max(-first, 0)
    operation[SECOND], operation[SECOND + 1] = max(second, ZEROS), max(-second, 0)


@portable
def _test_for(draft: Draft, root: Integer, node: Integer, child: Integer) -> Test:
    """The test that a row passes if it goes from the node to this child."""
    low, span = wide(draft.nodes[node, LOW]), wide(draft.nodes[node, SPAN])
    if span < 0:
        low, span = wide(1), wide(1)
    if child == node + 1:
        low, span = low + span, -span
    return draft.notes[node - root, TESTED], low, span


@portable
def _select(draft: Draft, root: Integer, node: Integer, field: Integer) -> Integer:
    """Append a SELECT between this field of the children's notes, and return its number."""
    number, right = _append(draft, SELECT), wide(draft.nodes[node, RIGHT])
    operation, notes = draft.operations[number], draft.notes
    _set_test(operation, TEST, _test_for(draft, root, node, right))
    _set_operands(operation, notes[right - root, field], notes[node + 1 - root, field])
    return number


@portable
def _reach(draft: Draft, reached: Integer, guard: Test) -> Integer:
    operation = draft.operations[_append(draft, REACH)]
    operation[REACHED] = reached
    _set_test(operation, GUARD, guard)
    return wide(operation[OUT])


@portable
def _set_jump(operation: Array, table: Integer, reached: Integer, guard: Test) -> None:
    operation[TABLE], operation[REACHED] = table, reached
    _set_test(operation, GUARD, guard)


@portable
def _child_at(draft: Draft, node: Integer, bin_: Integer) -> Integer:
    nodes = draft.nodes
    right = goes_right(draft.sets, nodes[node, LOW], nodes[node, SPAN], bin_)
    return wide(nodes[node, RIGHT]) if right else node + 1


@portable
def _value_at(draft: Draft, root: Integer, top: Integer, column: Integer, bin_: Integer) -> Integer:
    """The operand that holds the value of the subtree `top` when `column` is in this bin.

    It lists the nodes whose value can depend on the column, parents first, and then goes back
    through the list. Only a node with a changed child needs a new SELECT.
    """
    nodes, notes, listed, done = draft.nodes, draft.notes, 1, 0
    notes[0, LISTED] = top
    while done < listed:
        node = notes[done, LISTED]
        done += 1
        if nodes[node, COLUMN] == column:
            notes[listed, LISTED] = _child_at(draft, node, bin_)
            listed += 1
        elif notes[node - root, COLUMNS_BELOW] >> (column & 63) & 1:
            notes[listed, LISTED], notes[listed + 1, LISTED] = node + 1, nodes[node, RIGHT]
            listed += 2
    for position in range(listed - 1, -1, -1):
        node = notes[position, LISTED]
        note = notes[node - root]
        note[OPERAND] = note[VALUE]
        if nodes[node, COLUMN] == column:
            note[OPERAND] = notes[_child_at(draft, node, bin_) - root, OPERAND]
        elif note[COLUMNS_BELOW] >> (column & 63) & 1:
            left, right = notes[node + 1 - root], notes[nodes[node, RIGHT] - root]
            if left[OPERAND] != left[VALUE] or right[OPERAND] != right[VALUE]:
                note[OPERAND] = draft.operations[_select(draft, root, node, OPERAND), OUT]
    return notes[top - root, OPERAND]


@portable
def _jump(draft: Draft, root: Integer, node: Integer, bin_: Integer, table: Integer) -> None:
    """Write the jump of a node that changes sides between this bin and the one before."""
    nodes, notes = draft.nodes, draft.notes
    column = wide(nodes[node, COLUMN])
    highest = child = node
    while child != root:
        parent = notes[child - root, PARENT]
        if nodes[parent, COLUMN] == column:
            before = _child_at(draft, parent, bin_ - 1)
            if before != child or _child_at(draft, parent, bin_) != child:
                return  # The bin never gets here, or that ancestor's own jump covers it.
            highest = parent
        child = parent

    # A row gets here if it gets to the parent of `highest` and passes the other columns' tests
    # from there on. The last of those tests guards the jump itself.
    top, written = root if highest == root else notes[highest - root, PARENT], draft.counts[WRITTEN]
    reached, guard, child = notes[top - root, ARRIVES], (wide(ZEROS), wide(0), wide(1)), node
    while child != top:
        parent = notes[child - root, PARENT]
        if nodes[parent, COLUMN] != column:
            if guard[0] != ZEROS:
                reached = _reach(draft, reached, guard)
            guard = _test_for(draft, root, parent, child)
        child = parent
    after = before = wide(0)
    for side in range(bin_ - 1, bin_ + 1):
        before, after = after, _value_at(draft, root, _child_at(draft, node, side), column, side)

    # Where the jump has the operands of the node's own SELECT, one operation does both.
    operation = draft.operations[notes[node - root, OPERATION]]
    is_plain = (
        after == notes[nodes[node, RIGHT] - root, VALUE] and before == notes[node + 1 - root, VALUE]
    )
    if is_plain and operation[KIND] == SELECT and draft.counts[WRITTEN] == written:
        operation[KIND] = NODE
    else:
        operation = draft.operations[_append(draft, JUMP)]
        _set_operands(operation, after, before)
    _set_jump(operation, table + bin_, reached, guard)


@portable
def _find_arrivals(draft: Draft, root: Integer, end: Integer) -> None:
    """Write the operations that say which rows get to each node of a tree."""
    nodes, notes = draft.nodes, draft.notes
    notes[0, ARRIVES] = ONES
    for node in range(root, end):
        note, child = notes[node - root], wide(nodes[node, RIGHT])
        if nodes[node, COLUMN] < 0:
            continue
        notes[node + 1 - root, PARENT] = notes[child - root, PARENT] = node
        note[TESTED] = FIRST_BIN + nodes[node, COLUMN]
        if nodes[node, SPAN] < 0:
            operation = draft.operations[_append(draft, MEMBER)]
            _set_test(operation, TEST, (note[TESTED], wide(nodes[node, LOW]), wide(0)))
            note[TESTED] = operation[OUT]
        # Only a child's jump asks whether a row gets here.
        if node > root and max(nodes[node + 1, COLUMN], nodes[child, COLUMN]) >= 0:
            guard = _test_for(draft, root, note[PARENT], node)
            note[ARRIVES] = _reach(draft, notes[note[PARENT] - root, ARRIVES], guard)


@portable
def _find_values(draft: Draft, root: Integer, end: Integer) -> None:
    """Write the operations that give each node's value, and add the root's to TOTAL."""
    nodes, notes = draft.nodes, draft.notes
    for node in range(end - 1, root - 1, -1):
        note, column, child = notes[node - root], nodes[node, COLUMN], wide(nodes[node, RIGHT])
        if column < 0:
            note[VALUE], note[COLUMNS_BELOW] = -child, 0
            continue
        below = notes[node + 1 - root, COLUMNS_BELOW] | notes[child - root, COLUMNS_BELOW]
        note[COLUMNS_BELOW] = below | 1 << (wide(column) & 63)
        note[OPERATION] = _select(draft, root, node, VALUE)
        note[VALUE] = draft.operations[note[OPERATION], OUT]
    operation = draft.operations[_append(draft, JUMP)]
    _set_operands(operation, notes[0, VALUE], wide(0))
    _set_jump(operation, wide(TOTAL), wide(ONES), (wide(ZEROS), wide(0), wide(1)))


@host_function
def compile_trees(draft: Draft, roots: Array, tables: Array, ends: Array) -> None:
    """Write the operations of the trees, and in `ends` their count after each tree.

    If that count ends above the room for operations, call again with that much room.
    """
    nodes, counts = draft.nodes, draft.counts
    for number in range(len(roots) - 1):
        root, end = wide(roots[number]), wide(roots[number + 1])
        counts[FREE] = tables[-1]
        _find_arrivals(draft, root, end)
        _find_values(draft, root, end)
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
                if _child_at(draft, node, bin_) != _child_at(draft, node, bin_ - 1):
                    counts[FREE] = kept
                    _jump(draft, root, node, bin_, table)
        ends[number] = counts[WRITTEN]
