"""The releases of torch on which this project has run. docs/versions.md has the results."""

NEWEST_TESTED_TORCH = (2, 16)


def is_tested(torch_version: str) -> bool:
    major, minor = torch_version.split(".")[:2]
    return (int(major), int(minor)) <= NEWEST_TESTED_TORCH
