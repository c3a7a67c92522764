"""Loading hardware profiles."""

from pathlib import Path

from netsim.config.devices import DEFAULT_GROUP, PROFILES, DevicesConfig, HardwareProfile
from netsim.config.keys import validate_section
from netsim.config.loading import read_toml
from netsim.errors import InputError

PROFILE_DIRECTORY = Path(__file__).parent / "hardware"


def load_profile(name: str) -> HardwareProfile:
    """Load the built-in profile or the TOML file `name`. Raises InputError."""
    path = PROFILE_DIRECTORY / f"{name}.toml" if name in PROFILES else Path(name)
    return validate_section(HardwareProfile, read_toml(path), str(path))


def load_group_profiles(devices: DevicesConfig) -> list[HardwareProfile]:
    """Load each group's profile. Raise InputError if `frequency_ghz` is outside its range."""
    profiles = []
    for name, _, group in devices.list_groups():
        profile = load_profile(group.hardware)
        min_ghz, max_ghz = profile.range_ghz
        if isinstance(group.frequency_ghz, float) and not min_ghz <= group.frequency_ghz <= max_ghz:
            section = "devices" if name == DEFAULT_GROUP else f"devices.groups.{name}"
            raise InputError(
                f"{section}.frequency_ghz is {group.frequency_ghz:g}, but {group.hardware} runs at "
                f'{min_ghz:g} to {max_ghz:g} GHz. "none" selects its nominal frequency.'
            )
        profiles.append(profile)
    return profiles
