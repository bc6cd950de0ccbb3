"""Refusing the options of other libraries' functions."""


def refuse(**used: bool) -> None:
    for name, is_used in used.items():
        if is_used:
            raise ValueError(f"{name}: Dropforge does not support this option")
