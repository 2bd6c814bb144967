"""What the algorithms that learn from replay share."""

from lit_rl.off_policy.base import Objective, OffPolicy

__all__ = ["Objective", "OffPolicy"]
