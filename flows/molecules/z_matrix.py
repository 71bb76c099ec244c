"""Which bond, angle and torsion place each atom of a molecule."""

import collections
import dataclasses
from collections.abc import Sequence

from flows.errors import InputError


@dataclasses.dataclass(frozen=True)
class ZMatrix:
    """Rows (atom, bonded to, angle with, torsion with), in the order of placing.

    The first three rows lack three, two and one of those atoms.

    Attributes:
        rotatable: for each row from the fourth on, whether its torsion turns about a bond. Only
            one atom at each bond does. The others' torsions are measured from that atom, so they
            hardly vary.
    """

    rows: tuple[tuple[int, ...], ...]
    rotatable: tuple[bool, ...]


def z_matrix(bonds: Sequence[Sequence[int]]) -> ZMatrix:
    """Places the atoms outwards from the middle of the molecule, larger branches first.

    One bond of each ring is left out, so its length follows from the other coordinates.
    """
    neighbours = bonded_atoms(bonds)
    is_numbered = len(neighbours) >= 3 and min(map(min, bonds)) >= 0
    if not is_numbered or len(_search(neighbours, 0)[1]) < len(neighbours):
        raise InputError("The bonds must connect three or more atoms, numbered from 0.")
    root = min(range(len(neighbours)), key=lambda atom: max(_search(neighbours, atom)[1].values()))
    children = _search(neighbours, root)[0]
    sizes: dict[int, int] = {}
    for atom in reversed(children):
        sizes[atom] = 1 + sum(sizes[child] for child in children[atom])
        children[atom].sort(key=lambda child: -sizes[child])

    first, second, *others = children[root]
    rows: list[tuple[int, ...]] = [(root,), (first, root), (second, root, first)]
    rows += [(other, root, first, second) for other in others]
    rotatable = [False] * len(others)
    # Each atom's bond and angle give its children their angle and torsion.
    behind = {row[0]: row[1:3] for row in rows[2:]} | {first: (root, second)}
    for parent in list(children)[1:]:
        bonded, further = behind[parent]
        for index, child in enumerate(children[parent]):
            rows.append((child, parent, bonded, children[parent][0] if index else further))
            rotatable.append(index == 0)
            behind[child] = parent, bonded
    return ZMatrix(tuple(rows), tuple(rotatable))


def bonded_atoms(bonds: Sequence[Sequence[int]]) -> list[list[int]]:
    """The neighbours of each atom up to the last that has a bond, in rising order."""
    found: dict[int, set[int]] = collections.defaultdict(set)
    for first, second in bonds:
        found[int(first)].add(int(second))
        found[int(second)].add(int(first))
    return [sorted(found[atom]) for atom in range(1 + max(found, default=0))]


def _search(neighbours: list[list[int]], root: int) -> tuple[dict[int, list[int]], dict[int, int]]:
    """Each atom's children and depth in a breadth-first tree, in the order of their visits."""
    children, depths, waiting = {}, {root: 0}, collections.deque([root])
    while waiting:
        atom = waiting.popleft()
        children[atom] = [other for other in neighbours[atom] if other not in depths]
        depths |= dict.fromkeys(children[atom], depths[atom] + 1)
        waiting.extend(children[atom])
    return children, depths
