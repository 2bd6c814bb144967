"""What the actor-critics that learn from fresh rollouts share."""

from lit_rl.on_policy.base import OnPolicy
from lit_rl.on_policy.samples import Samples, Segment

__all__ = ["OnPolicy", "Samples", "Segment"]
