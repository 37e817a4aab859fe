"""Runs independent rounds, and reports all that failed."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from node import NotStarted
from workload import Refused


def run_rounds(play, cases, folder, rng):
    """Adds up and prints the figures that `play(case, folder, rng)` gives."""
    figures, failures = Counter(), []

    def attempt(number, case, seed):
        own = folder / str(number)
        try:
            counted = play(case, own, Random(seed))
        except (AssertionError, NotStarted, Refused) as error:
            failures.append(f"{case}: {type(error).__name__}: {error} (see {own})")
            return {"failed": 1}
        shutil.rmtree(own)
        return counted

    seeds = [rng.random() for _ in cases]
    # Rounds spend much of their time waiting.
    with ThreadPoolExecutor(3) as pool:
        for counted in pool.map(attempt, range(len(cases)), cases, seeds):
            figures.update(counted)
    print(", ".join(f"{count} {name}" for name, count in figures.items()))
    assert not failures, "\n".join([f"{len(failures)} of {len(cases)} failed", *sorted(failures)])
    return figures
