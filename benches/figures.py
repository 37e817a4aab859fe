"""Print what several rounds measured: each figure's median and range, and its target."""

import operator
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

Figures = dict[str, float]

RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    """A bound on a figure's median, or on its value in every round."""

    relation: str
    bound: float
    every_round: bool = False

    def verdict(self, values: list[float]) -> str:
        judged = values if self.every_round else [statistics.median(values)]
        met = all(RELATIONS[self.relation](value, self.bound) for value in judged)
        return f"{self.relation:>4} {self.bound:<6g}{'met' if met else 'MISSED'}"


def report(part: str, rounds: list[Figures], targets: Mapping[str, Target] | None = None) -> None:
    targets = targets or {}
    if unmeasured := targets.keys() - rounds[0].keys():
        raise KeyError(f"{part} has targets without figures: {unmeasured}")
    print(f"{part:48}{'median':>10}{'least':>10}{'most':>10}{'  target' if targets else ''}")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        largest = max(map(abs, values))
        places = 3 if largest < 10 else 1 if largest < 100 else 0
        spread = (statistics.median(values), min(values), max(values))
        columns = "".join(f"{value:10,.{places}f}" for value in spread)
        verdict = targets[name].verdict(values) if name in targets else ""
        print(f"  {name:46}{columns}{verdict}", flush=True)
