import inspect
from dataclasses import dataclass

from flows.parameters import build_flow_signature, get_config_description


@dataclass(kw_only=True)
class BaseConfig:
    """Base description.

    Args:
        seed: The random seed.
    """

    seed: int = 0


@dataclass
class ChildConfig(BaseConfig):
    """Child description.

    Args:
        source: The input directory.
    """

    source: str


def test_get_config_description_omits_args_section():
    assert get_config_description(ChildConfig) == "Child description."


def test_build_flow_signature_includes_inherited_fields():
    @build_flow_signature(ChildConfig)
    def build_config(*args, **kwargs):
        return ChildConfig(*args, **kwargs)

    assert str(inspect.signature(build_config)) == "(source: str, seed: int = 0)"
    assert build_config.__annotations__ == {"source": str, "seed": int}
    assert build_config.__doc__.splitlines() == [
        "Child description.",
        "",
        "Args:",
        "    source: The input directory.",
        "    seed: The random seed.",
    ]
    assert build_config("images", seed=3) == ChildConfig("images", seed=3)
