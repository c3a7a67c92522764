"""The section [privacy]."""

from typing import Self

from pydantic import model_validator

from netsim.config.base import Section, define_key


class PrivacyConfig(Section):
    """Device-level differential privacy. See [algorithms](algorithms.md#differential-privacy)."""

    clip_norm: float | None = define_key(
        None, "Bound C on the norm of each payload. Unset: no privacy mechanism.", ge=1e-12, le=1e12
    )
    noise_multiplier: float = define_key(
        0.0, "Each device adds Gaussian noise with standard deviation this times C.", ge=0, le=1e6
    )
    delta: float = define_key(1e-5, "The δ at which rounds.epsilon is computed.", ge=1e-100, lt=1)

    @model_validator(mode="after")
    def _validate_clipping(self) -> Self:
        if self.noise_multiplier and self.clip_norm is None:
            raise ValueError(
                "privacy.noise_multiplier requires privacy.clip_norm: no noise hides an update of "
                "unbounded norm"
            )
        return self
