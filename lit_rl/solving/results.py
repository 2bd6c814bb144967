"""What solving one problem gives."""

from typing import Any, Literal, NamedTuple


class Result(NamedTuple):
    """Costs are in the file's units. `seconds` has the policy, the baselines and the search."""

    name: str
    cost: float
    baseline_cost: float | None
    seconds: float
    solution: Any
    details: dict[str, Any]
    """What else the task reports."""
    found_by: Literal["policy", "baseline", "search"]
    policy_cost: float | None
    """None if the policy cannot read the problem."""

    def as_json(self) -> dict[str, Any]:
        """One flat object, with the solution last."""
        first = {key: getattr(self, key) for key in ("name", "cost", "found_by", "policy_cost", "baseline_cost")}
        return first | self.details | {"seconds": round(self.seconds, 4), "solution": self.solution}
