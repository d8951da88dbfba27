"""Cover a product of cases with a part of it."""

import itertools


def by_pairs(*axes):
    """Return cases among which every two values, of different axes, meet."""
    places = list(itertools.combinations(range(len(axes)), 2))
    cases = list(itertools.product(*(range(len(axis)) for axis in axes)))

    def pairs_in(case):
        return {(a, case[a], b, case[b]) for a, b in places}

    unmet = set().union(*map(pairs_in, cases))
    chosen = []
    while unmet:
        chosen.append(max(cases, key=lambda case: len(pairs_in(case) & unmet)))
        unmet -= pairs_in(chosen[-1])
    return [tuple(axis[index] for axis, index in zip(axes, case, strict=True)) for case in chosen]
