"""The function between an expert's two projections."""

from dataclasses import KW_ONLY, dataclass

from .errors import bad_value, check_choice, plain

NAMES = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "gpt_oss")


@dataclass(frozen=True)
class Activation:
    """`f(gate) * up`, or `f(up)` for experts that have no gate.

    Args:
        name: `f` is "silu", "gelu", "gelu_tanh", "relu" or "relu2" (its square). "gpt_oss" is
            `gate * sigmoid(alpha * gate) * (up + 1)`, with a limit of 7 unless one is given.
        limit: caps the gate from above, and clamps `up` to [-limit, limit].
        clamp: whether the gate is capped "before" `f` (DeepSeek-V4, gpt-oss) or "after" it (Step-3.7).
        alpha: the slope of the sigmoid in "gpt_oss"; 1.702 unless given.
    """

    name: str = "silu"
    _: KW_ONLY
    limit: float | None = None
    clamp: str = "before"
    alpha: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, NAMES)
        check_choice("clamp", self.clamp, ("before", "after"))
        object.__setattr__(self, "name", plain(self.name))
        object.__setattr__(self, "clamp", plain(self.clamp))
        if self.name == "gpt_oss":
            object.__setattr__(self, "limit", 7.0 if self.limit is None else self.limit)
            object.__setattr__(self, "alpha", 1.702 if self.alpha is None else self.alpha)
        elif self.alpha is not None:
            raise bad_value("alpha", f"None for {self.name!r}, as only 'gpt_oss' has one", self.alpha)
        for field, value in (("limit", self.limit), ("alpha", self.alpha)):
            if value is not None:
                if not isinstance(value, int | float) or not value > 0:
                    raise bad_value(field, "a positive number", repr(value))
                object.__setattr__(self, field, float(value))

    @property
    def has_a_kink(self) -> bool:
        """Whether its derivative jumps."""
        return self.limit is not None or self.name == "relu"
